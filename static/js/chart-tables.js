// The figures behind the charts whose pages do not list them. A table is built when it is opened.

const number = (value, digits = 0) =>
  (value ?? null) === null ? "–" : value.toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits });
const clock = (time, hours) => time.slots[Math.round(hours * 4)];

// Each returns the headings and the rows. A cell is a text, or a text with an address.
const TABLES = {
  timeline: ({ axis: time, load, capacity, use }) => [
    ["Time", "Own", "On demand", "Spot", "Own capacity", ...(use ? ["Measured", "Really used"] : [])],
    capacity.map((_, slot) => [
      time.slots[slot],
      ...[load.own, load.on_demand, load.spot, capacity, ...(use ? [use.measured, use.used] : [])].map((gpus) => number(gpus[slot])),
    ]),
  ],
  schedule: ({ axis: time, lanes }) => [
    ["Job", "Pool", "GPUs", "From", "To"],
    lanes.flatMap((lane) =>
      lane.blocks
        .toSorted((a, b) => a.start - b.start)
        .map((block) => [{ text: block.lines[0], url: block.url }, lane.name, number(block.gpus, block.gpus % 1 ? 2 : 0), clock(time, block.start), clock(time, block.end)]),
    ),
  ],
  prices: ({ axis: time, pools, prices }) => [
    ["Hour", ...pools],
    prices[0].map((_, hour) => [clock(time, hour), ...prices.map((row) => number(row[hour], 2))]),
  ],
  search: (history) => [["Seconds", "Cost", "Bound"], history.map(([seconds, cost, bound]) => [number(seconds, 2), number(cost), number(bound)])],
  curves: ({ curves, currency }) => [
    ["Offer", "From", `${currency} a GPU hour`],
    curves.flatMap(({ name, steps, is_forecast: isForecast }) =>
      steps
        .filter(([, price], index) => price !== null && price !== steps[index - 1]?.[1])
        .map(([time, price]) => [isForecast ? `${name} (forecast)` : name, time, number(price, 3)]),
    ),
  ],
  usage: ({ policies, from_day: firstDay }) => [
    ["Day and hour", ...policies.flatMap(({ name }) => [`${name}: own`, `${name}: rented`])],
    policies[0].own.map((_, hour) => [
      `Day ${firstDay + Math.floor(hour / 24)}, ${hour % 24}:00`,
      ...policies.flatMap(({ own, rented }) => [number(own[hour]), number(rented[hour])]),
    ]),
  ],
};

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function table([headings, rows]) {
  const cell = (value) => element("td", {}, value.url ? element("a", { href: value.url }, value.text) : (value.text ?? value));
  const body = element("tbody", {});
  for (const row of rows) body.append(element("tr", {}, ...row.map(cell)));
  const head = element("thead", {}, element("tr", {}, ...headings.map((heading) => element("th", {}, heading))));
  return element("table", { className: "table card-table" }, head, body);
}

export function offerTable(chart, data) {
  const tabulate = TABLES[chart.dataset.chart];
  const frame = chart.parentElement;
  if (!tabulate || frame.nextElementSibling?.matches(".chart-table")) return;
  const scroller = element("div", { className: "table-responsive capped" });
  const details = element("details", { className: "chart-table" }, element("summary", {}, "Show as a table"), scroller);
  details.addEventListener("toggle", () => scroller.append(table(tabulate(data))), { once: true });
  frame.after(details);
}
