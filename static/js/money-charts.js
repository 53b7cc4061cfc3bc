// The charts of invoices and reports.
import { PALETTE, PATTERNS, SYMBOLS, asText, axis, colour, pattern, plot } from "./chart-style.js";

const KNOWN = { Own: "buy-own", "Own GPUs": "buy-own", "On own GPUs": "buy-own", "On demand": "buy-on_demand", "Rented on demand": "buy-on_demand", Spot: "buy-spot" };
const LEGEND = { showlegend: true, legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal", itemclick: false, itemdoubleclick: false } };

const shade = (name, index) => (Object.hasOwn(KNOWN, name) ? colour(KNOWN[name]) : PALETTE[index % PALETTE.length]);
const filling = (name, index) => ({ color: shade(name, index), pattern: pattern(PATTERNS[index % PATTERNS.length], shade(name, index)) });
const moneyAxis = (currency, options) => axis({ tickformat: ",~f", title: { text: currency }, automargin: true, zeroline: true, zerolinecolor: colour("chart-text"), ...options });
const written = (amount, currency) => `${Number(amount).toLocaleString("en", { minimumFractionDigits: 2, maximumFractionDigits: 2 })} ${currency}`;

// By position, so that labels which look like numbers or dates, or are alike, stay apart.
const positions = (labels) => labels.map((_, index) => index);
function labelAxis(labels, options) {
  const every = Math.ceil(labels.length / (options?.autorange ? Infinity : 14)) || 1;
  const shown = positions(labels).filter((index) => index % every === 0);
  return axis({ tickvals: shown, ticktext: shown.map((index) => labels[index]), showgrid: false, automargin: true, ...options });
}
const rowAxis = (labels) => labelAxis(labels.map((label) => `${asText(label)}  `), { autorange: "reversed" });

function waterfall(element, { steps, currency }) {
  let level = 0;
  const bars = steps.map(({ amount, is_total: isTotal }) => {
    const base = isTotal ? 0 : level;
    level = base + Number(amount);
    return { base, size: Number(amount), level, isTotal };
  });
  const trace = {
    type: "bar",
    x: positions(steps),
    y: bars.map((bar) => bar.size),
    base: bars.map((bar) => bar.base),
    marker: { color: bars.map(({ size, isTotal }) => colour(isTotal ? "kind-inference" : size > 0 ? "buy-on_demand" : "buy-own")) },
    hoverinfo: "text",
    hovertext: steps.map((step) => `${step.label}: ${written(step.amount, currency)}`),
  };
  const line = { color: colour("chart-text"), width: 1 };
  // The parts are small beside the totals, so the axis begins a little below them.
  const [low, high] = [Math.min, Math.max].map((pick) => pick(...bars.map((bar) => bar.level)));
  const range = low > high / 2 && high > low ? [low - (high - low) * 0.4, high + (high - low) * 0.12] : undefined;
  const sign = ({ size, isTotal }) => (size < 0 ? "−" : isTotal ? "" : "+");
  plot(element, [trace], {
    height: 320,
    margin: { l: 70, r: 24, t: 30, b: 50 },
    xaxis: labelAxis(steps.map((step) => step.label.replace(/^(.{5,13}) (?=\S)/, "$1<br>")), { tickangle: 0 }),
    yaxis: moneyAxis(range ? `${currency}, not from zero` : currency, { range }),
    shapes: bars.slice(0, -1).map((bar, x) => ({ type: "line", x0: x - 0.4, x1: x + 1.4, y0: bar.level, y1: bar.level, line, layer: "below" })),
    annotations: bars.map((bar, x) => ({
      x, y: Math.max(bar.base, bar.level), yanchor: "bottom", showarrow: false, font: { color: colour("chart-ink") },
      text: sign(bar) + written(Math.abs(bar.size), "").trim(),
    })),
  });
}

function spend(element, { x, groups, currency }) {
  const sides = { planned: ["planned", 0.35], run: ["run", 0.7], assumed: ["run", 0.7], invoiced: ["invoiced", 1] };
  const traces = Object.entries(sides).flatMap(([side, [offsetgroup, opacity]]) =>
    groups.map((group, index) => ({
      type: "bar",
      name: asText(group.name),
      x: positions(x),
      y: group[side],
      offsetgroup,
      showlegend: side === "invoiced",
      marker: { ...filling(group.name, index), opacity, line: { color: colour("chart-ink"), width: side === "assumed" ? group[side].map((amount) => (Number(amount) ? 1.5 : 0)) : 0 } },
      hoverinfo: "text",
      hovertext: group[side].map((amount, at) => `<b>${asText(group.name)}</b>, ${x[at]}<br>${written(amount, currency)} ${side}`),
    })),
  );
  plot(element, traces, { height: 360, margin: { l: 70, r: 24, t: 40, b: 36 }, barmode: "relative", bargroupgap: 0.06, xaxis: labelAxis(x), yaxis: moneyAxis(currency), ...LEGEND });
}

function shares(element, { labels, series, currency, is_count: isCount }) {
  const traces = series.map(({ name, values }, index) => ({
    type: "bar", orientation: "h", name: asText(name), x: values, y: positions(labels), marker: filling(name, index),
    hoverinfo: "text", hovertext: values.map((amount) => `${asText(name)}: ${isCount ? amount : written(amount, currency)}`),
  }));
  plot(element, traces, { height: 28 * labels.length + 110, margin: { l: 120, r: 24, t: 40, b: 46 }, barmode: "relative", xaxis: moneyAxis(currency), yaxis: rowAxis(labels), ...LEGEND });
}

function forecast(element, { teams, currency }) {
  const y = positions(teams);
  const values = (key) => teams.map((team) => (team[key] === null ? null : Number(team[key])));
  const reach = (key) => teams.map((team) => Math.abs((team[key] ?? team.expected) - team.expected));
  const hovertemplate = `%{x:,.2f} ${currency}`;
  const bar = (name, x, marker) => ({ type: "bar", orientation: "h", name, x, y, hovertemplate, marker: { color: colour("kind-inference"), ...marker } });
  const mark = (name, key, marker) => ({ name, x: values(key), y, mode: "markers", hovertemplate, marker });
  const range = { type: "data", symmetric: false, array: reach("high"), arrayminus: reach("low"), color: colour("chart-ink"), thickness: 1.5 };
  const traces = [
    bar("So far", values("certain")),
    bar("Assumed so far", values("assumed"), { pattern: { shape: "/", size: 5, solidity: 0.5 } }),
    bar("Planned", values("planned"), { opacity: 0.35 }),
    { ...mark("Month's end", "expected", { size: 9, color: colour("chart-ink") }), error_x: range },
    mark("Budget", "budget", { symbol: "line-ns", size: 20, line: { width: 3, color: colour("buy-on_demand") } }),
  ];
  const labels = teams.map((team) => team.team);
  plot(element, traces, { height: 34 * teams.length + 110, margin: { l: 120, r: 24, t: 40, b: 46 }, barmode: "stack", xaxis: moneyAxis(currency), yaxis: rowAxis(labels), ...LEGEND });
}

function trend(element, { x, series, currency }) {
  const traces = series.map(({ name, values }, index) => ({
    name, x: positions(x), y: values.map((amount) => amount && Number(amount)), mode: "lines+markers", line: { color: shade(name, index) },
    marker: { symbol: SYMBOLS[index % SYMBOLS.length], size: 8 }, hovertemplate: `%{y:,.0f} ${currency}`,
  }));
  plot(element, traces, { height: 300, margin: { l: 70, r: 24, t: 40, b: 36 }, xaxis: labelAxis(x), yaxis: moneyAxis(currency, { rangemode: "tozero" }), ...LEGEND });
}

export const MONEY_CHARTS = { waterfall, spend, shares, forecast, trend };
