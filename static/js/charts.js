// Draws the Plotly figures that the server has built (core/charts.py), in the colours of the theme.

const chartOf = (element) => JSON.parse(element.nextElementSibling.textContent);

// Replaces the style sheet's variables, such as `var(--chart-ink)`, but never in a label that someone typed.
function applyTheme(value, style, key = "") {
  if (typeof value === "string" && /color|family/.test(key)) return value.replace(/^var\((.+)\)$/, (_, name) => style.getPropertyValue(name).trim());
  if (typeof value !== "object" || value === null) return value;
  for (const name of Object.keys(value)) value[name] = applyTheme(value[name], style, Array.isArray(value) ? key : name);
  return value;
}

async function draw(element) {
  const { data, layout } = applyTheme(chartOf(element).figure, getComputedStyle(document.documentElement));
  const { narrow_margin: narrowMargin, scroll_to: scrollTo } = layout.meta ?? {};
  if (narrowMargin && element.clientWidth < 600) layout.margin.l = narrowMargin;
  element.style.height = `${layout.height}px`;
  await Plotly.newPlot(element, data, layout, { displayModeBar: false, responsive: true, showTips: false });
  makeScalable(element);
  element.on("plotly_afterplot", () => makeScalable(element));
  element.on("plotly_click", ({ points: [{ customdata: url }] }) => url && location.assign(url));
  if (scrollTo && location.hash === "#schedule") {
    history.replaceState(null, "", location.pathname + location.search);
    window.scrollTo(0, element.getBoundingClientRect().top + window.scrollY + scrollTo - window.innerHeight / 2);
  }
}

function make(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function table([headings, ...rows]) {
  const cell = (value) => make("td", {}, Array.isArray(value) ? make("a", { href: value[1] }, value[0]) : value);
  const body = make("tbody", {});
  for (const row of rows) body.append(make("tr", {}, ...row.map(cell)));
  const head = make("thead", {}, make("tr", {}, ...headings.map((heading) => make("th", {}, heading))));
  return make("table", { className: "table card-table" }, head, body);
}

// A chart is drawn for the screen's width. With a view box, the style sheet can scale it to the paper's.
function makeScalable(element) {
  for (const svg of element.querySelectorAll(".main-svg")) svg.setAttribute("viewBox", `0 0 ${svg.getAttribute("width")} ${svg.getAttribute("height")}`);
}

export function drawCharts() {
  document.querySelectorAll("[data-chart]").forEach(draw);
}

// A table may have thousands of rows, so it is built when it is opened.
export function setUpChartTables() {
  for (const details of document.querySelectorAll(".chart-table")) {
    const element = details.previousElementSibling.querySelector("[data-chart]");
    details.addEventListener("toggle", () => details.lastElementChild.append(table(chartOf(element).table)), { once: true });
  }
}
