// What all charts share. Colours come from the style sheet, so a kind looks the same everywhere.

export const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

// Plotly reads labels as a kind of HTML, and people name their jobs and sites freely.
export const asText = (words) => words.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

export const PALETTE = ["#3b82f6", "#f59e0b", "#14a89a", "#8b5cf6", "#e5484d", "#84b84a", "#ec6cb9", "#8a94a6"];

// Series differ in one of these too, for readers who cannot tell the colours apart. The style sheet's keys agree.
export const PURCHASE_PATTERNS = { own: "", on_demand: "/", spot: "." };
export const PATTERNS = ["", ".", "\\", "-", "x", "|", "+", "/"];
export const SYMBOLS = ["circle", "square", "diamond", "triangle-up", "x", "triangle-down", "cross", "star"];

export const pattern = (shape, ground) => ({ shape, bgcolor: ground, fgcolor: colour("chart-paper"), fgopacity: 0.7, size: 6, solidity: 0.22 });

export const TIME_MARGIN = { l: 150, r: 24, t: 26, b: 30 };

export function axis(options = {}) {
  return { gridcolor: colour("chart-grid"), zeroline: false, ticks: "", fixedrange: true, ...options };
}

export function timeAxis(time, options = {}) {
  return axis({ range: [0, time.hours], tickvals: time.ticks, ticktext: time.labels, ...options });
}

export function nowLine(time) {
  if (time.now === null) return { shapes: [], annotations: [] };
  const ink = colour("chart-ink");
  return {
    shapes: [{ type: "line", x0: time.now, x1: time.now, yref: "paper", y0: 0, y1: 1, line: { color: ink, width: 1.5 } }],
    annotations: [
      { x: time.now, yref: "paper", y: 1, yanchor: "bottom", text: "<b>now</b>", showarrow: false, font: { color: ink } },
    ],
  };
}

export function plot(element, traces, layout) {
  const font = { family: getComputedStyle(document.body).fontFamily, size: 12, color: colour("chart-text") };
  element.style.height = `${layout.height}px`;
  const common = {
    font,
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    showlegend: false,
    hoverlabel: { align: "left", bgcolor: colour("chart-paper"), bordercolor: colour("chart-text"), font: { ...font, color: colour("chart-ink") } },
  };
  return Plotly.newPlot(element, traces, { ...common, ...layout }, { displayModeBar: false, responsive: true, showTips: false });
}
