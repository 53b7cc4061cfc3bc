// What every page does: keep itself current, switch the theme, and the small helps in forms.
import { drawCharts } from "./charts.js";
import { drawFleetMap } from "./fleet-map.js";

const content = () => document.getElementById("content");
let refreshing = false;
let hasInput = false;

function showChosenFields(form) {
  const choice = form.elements[form.dataset.switch].value;
  for (const part of form.querySelectorAll("[data-for]")) {
    part.hidden = !part.dataset.for.split(" ").includes(choice);
  }
}

function setUp() {
  document.querySelectorAll("form[data-switch]").forEach(showChosenFields);
  drawCharts();
  drawFleetMap();
}

async function refresh() {
  if (refreshing || hasInput || document.hidden) return;
  refreshing = true;
  try {
    const response = await fetch(location.href);
    const fresh = new DOMParser().parseFromString(await response.text(), "text/html").getElementById("content");
    if (!fresh || hasInput) return;
    if (fresh.querySelector("[data-chart]") && !window.Plotly) return location.reload();
    const { scrollY } = window;
    content().querySelectorAll(".js-plotly-plot").forEach((chart) => Plotly.purge(chart));
    content().replaceWith(fresh);
    setUp();
    window.scrollTo({ top: scrollY, behavior: "instant" });
  } catch {
    // The server is away; the next poll tries again.
  } finally {
    refreshing = false;
  }
}

document.addEventListener("htmx:afterSettle", () => {
  const banner = document.getElementById("banner");
  const isOutdated = banner && "live" in content().dataset && banner.dataset.plan !== content().dataset.plan;
  document.getElementById("outdated").hidden = !(isOutdated && hasInput);
  if (isOutdated || content().querySelector("[data-refresh]")) refresh();
});

document.addEventListener("input", ({ target }) => {
  // A refresh would throw away what someone is typing.
  if (target.form) hasInput = true;
});

document.addEventListener("change", ({ target }) => {
  if (target.form?.dataset.switch) showChosenFields(target.form);
  if (target.form && "submitOnChange" in target.form.dataset) target.form.requestSubmit();
});

document.addEventListener("submit", (event) => {
  const question = event.submitter?.dataset.confirm ?? event.target.dataset.confirm;
  if (question && !confirm(question)) event.preventDefault();
});

document.addEventListener("keydown", (event) => {
  const search = document.querySelector("input[type=search]");
  if (event.key === "/" && search && !event.target.matches("input, textarea, select")) {
    event.preventDefault();
    search.focus();
  }
});

document.querySelector("[data-toggle-theme]").addEventListener("click", () => {
  const root = document.documentElement.dataset;
  root.bsTheme = root.bsTheme === "dark" ? "light" : "dark";
  localStorage.setItem("theme", root.bsTheme);
  drawCharts();
});

setUp();
