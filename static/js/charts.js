// Draws each element that names a chart in `data-chart`, from the JSON that `data-source` points to.
import { PALETTE, PURCHASE_PATTERNS, SYMBOLS, TIME_MARGIN, asText, axis, colour, nowLine, pattern, plot, timeAxis } from "./chart-style.js";
import { offerTable } from "./chart-tables.js";
import { MONEY_CHARTS } from "./money-charts.js";
import { schedule } from "./schedule.js";

const PURCHASES = { own: "Own", on_demand: "On demand", spot: "Spot" };

function area(purchase) {
  const fillcolor = colour(`buy-${purchase}`);
  return { fillcolor, fillpattern: pattern(PURCHASE_PATTERNS[purchase], fillcolor) };
}

function timeline(element, { axis: time, load, capacity, use }) {
  const x = time.slots.map((_, slot) => slot / 4);
  const closed = (values) => [...values, values.at(-1)];
  let below = capacity.map(() => 0);
  const areas = Object.keys(PURCHASES).map((purchase, index) => {
    below = below.map((gpus, slot) => gpus + load[purchase][slot]);
    const fill = index ? "tonexty" : "tozeroy";
    return { x, y: closed(below), mode: "lines", line: { shape: "hv", width: 0 }, fill, ...area(purchase), hoverinfo: "skip" };
  });
  const gpus = (values, slot) => Math.round(values[slot]).toLocaleString("en");
  const real = (slot) => ((use?.used[slot] ?? null) === null ? "not measured" : `${use.used[slot].toLocaleString("en", { maximumFractionDigits: 1 })} of ${use.measured[slot].toLocaleString("en", { maximumFractionDigits: 1 })} measured`);
  const hovertext = capacity.map((_, slot) =>
    [`<b>${time.slots[slot]}</b>`, ...Object.entries(PURCHASES).map(([key, label]) => `${label}: ${gpus(load[key], slot)}`), `Own capacity: ${gpus(capacity, slot)}`, `Really used: ${real(slot)}`].join("<br>"),
  );
  const line = { shape: "hv", dash: "dash", width: 1.5, color: colour("chart-ink") };
  // Both ends of each slot, so that a lone one shows and a gap stays a gap.
  const steps = (values, dash) => ({
    x: values.flatMap((_, slot) => [slot / 4, (slot + 1) / 4]), y: values.flatMap((value) => [value, value]),
    mode: "lines", line: { dash, width: 2, color: colour("chart-ink") }, hoverinfo: "skip",
  });
  const measured = use ? [steps(use.measured, "dot"), steps(use.used, "solid")] : [];
  plot(element, [...areas, ...measured, { x, y: closed(capacity), mode: "lines", line, hovertext: closed(hovertext), hoverinfo: "text" }], {
    height: 240,
    margin: element.clientWidth < 600 ? { ...TIME_MARGIN, l: 90 } : TIME_MARGIN,
    hovermode: "x",
    xaxis: timeAxis(time, { unifiedhovertitle: { text: " " }, hoverformat: " " }),
    yaxis: axis({ rangemode: "tozero", tickformat: ",d", ticksuffix: " GPUs  " }),
    ...nowLine(time),
  });
}

function prices(element, { axis: time, pools, prices: rows, currency }) {
  const values = rows.flat().filter((price) => price !== null).sort((a, b) => a - b);
  const map = {
    type: "heatmap",
    x: rows[0].map((_, hour) => hour + 0.5),
    z: rows,
    xgap: 1,
    ygap: 2,
    // One hour in which a deadline hangs by a thread would otherwise wash out all the rest.
    zmin: 0,
    zmax: values[Math.floor(values.length * 0.98)] || values.at(-1) || 1,
    colorscale: [[0, colour("chart-lane")], [0.5, colour("heat-middle")], [1, colour("heat-top")]],
    colorbar: { orientation: "h", thickness: 8, len: 0.3, x: 1, xanchor: "right", y: 1, yanchor: "bottom", outlinewidth: 0 },
    hoverongaps: false,
    hoverinfo: "text",
    text: rows.map((row, index) => row.map((price, hour) => `<b>${asText(pools[index])}</b><br>${time.slots[hour * 4]}: ${price?.toFixed(2)} ${currency} a GPU hour`)),
  };
  plot(element, [map], {
    height: 26 * pools.length + 90,
    margin: { ...TIME_MARGIN, t: 50 },
    xaxis: timeAxis(time, { showgrid: false }),
    yaxis: axis({ autorange: "reversed", showgrid: false, tickvals: pools.map((_, index) => index), ticktext: pools.map((name) => `${asText(name)}  `) }),
    shapes: nowLine(time).shapes,
  });
}

function search(element, history) {
  const series = (column, name, shade, dash) => ({
    name, x: history.map((point) => point[0]), y: history.map((point) => point[column]), mode: "lines+markers",
    line: { shape: "hv", color: colour(shade), dash }, marker: { size: 4 }, hovertemplate: `${name}: %{y:,.0f}<extra></extra>`,
  });
  // The first plans are far dearer, and would flatten the part that matters.
  const [, cost, bound] = history.at(-1);
  const spread = Math.max(cost - (bound ?? cost), cost * 0.01, 1);
  plot(element, [series(1, "Best plan so far", "kind-inference", "solid"), series(2, "Proven bound", "buy-own", "dash")], {
    height: 260,
    showlegend: true,
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    margin: { ...TIME_MARGIN, l: 80 },
    xaxis: axis({ ticksuffix: " s", rangemode: "tozero" }),
    yaxis: axis({ tickformat: ",d", range: [Math.max(0, cost - 3 * spread), cost + 3 * spread] }),
  });
}

function budgets(element, { budgets: rows, currency }) {
  const line = {
    x: rows.map((row) => Number(row.rent_today)),
    y: rows.map((row) => row.work_today),
    text: rows.map((row) => (row.late ? `${row.late} late` : "")),
    mode: "lines+markers+text",
    textposition: "top center",
    cliponaxis: false,
    line: { color: colour("kind-inference") },
    marker: { size: 10, color: rows.map((row) => colour(row.late ? "buy-on_demand" : "kind-inference")) },
    hovertemplate: `%{x:,.0f} ${currency}<br>%{y:,.0f} A100 hours<extra></extra>`,
  };
  plot(element, [line], {
    height: 320,
    margin: { l: 90, r: 30, t: 26, b: 56 },
    xaxis: axis({ title: { text: `Rent today, ${currency}` }, tickformat: ",d" }),
    yaxis: axis({ title: { text: "Work done today, A100 hours" }, tickformat: ",d", automargin: true }),
  });
}

function curves(element, { curves: rows, now, currency }) {
  const names = [...new Set(rows.map((row) => row.name))];
  const lines = rows.map(({ name, steps, is_forecast: isForecast }) => ({
    name: asText(isForecast ? `${name} (forecast)` : name),
    x: steps.map((step) => step[0]),
    y: steps.map((step) => step[1]),
    mode: "lines+markers",
    marker: { symbol: SYMBOLS[names.indexOf(name) % SYMBOLS.length], size: 8, maxdisplayed: 8 },
    line: { shape: "hv", width: 2, dash: isForecast ? "dot" : "solid", color: PALETTE[names.indexOf(name) % PALETTE.length] },
    hovertemplate: `%{y:.3f} ${currency}`,
  }));
  plot(element, lines, {
    height: 340,
    margin: { l: 60, r: 24, t: 26, b: 30 },
    showlegend: true,
    legend: { orientation: "h", y: -0.15 },
    hovermode: "x unified",
    xaxis: axis({ type: "date", tickformat: "%a %-d %b", hoverformat: "%a %-d %b %Y %H:%M" }),
    yaxis: axis({ rangemode: "tozero", tickformat: ".2f" }),
    ...nowLine({ now }),
  });
}

function usage(element, { policies, own_gpus: capacity, from_day: firstDay }) {
  const top = Math.max(capacity, ...policies.flatMap(({ own, rented }) => own.map((gpus, hour) => gpus + rented[hour]))) * 1.05;
  const layout = { height: 150 * policies.length + 60, margin: { l: 80, r: 24, t: 16, b: 46 }, hovermode: "x", shapes: [] };
  const traces = policies.flatMap(({ name, own, rented }, row) => {
    const suffix = row ? row + 1 : "";
    const domain = [1 - (row + 0.9) / policies.length, 1 - row / policies.length];
    layout[`yaxis${suffix}`] = axis({ domain, range: [0, top], title: { text: name }, tickformat: ",d" });
    layout.shapes.push({ type: "line", xref: "paper", x0: 0, x1: 1, yref: `y${suffix}`, y0: capacity, y1: capacity, line: { dash: "dash", width: 1.5, color: colour("chart-ink") } });
    const series = (y, label, purchase) => ({
      x: y.map((_, hour) => firstDay + (hour + 0.5) / 24), y, yaxis: `y${suffix}`, stackgroup: name, line: { width: 0 }, ...area(purchase), hovertemplate: `%{y:,.0f} ${label}<extra></extra>`,
    });
    return [series(own, "own", "own"), series(rented, "rented", "on_demand")];
  });
  plot(element, traces, { ...layout, xaxis: axis({ anchor: `y${policies.length}`, title: { text: "Day of the log" }, hoverformat: ".2f" }) });
}

const CHARTS = { usage, curves, timeline, schedule, prices, search, budgets, ...MONEY_CHARTS };

export function drawCharts() {
  for (const element of document.querySelectorAll("[data-chart]")) {
    const data = JSON.parse(document.getElementById(element.dataset.source).textContent);
    CHARTS[element.dataset.chart](element, data);
    offerTable(element, data);
  }
}
