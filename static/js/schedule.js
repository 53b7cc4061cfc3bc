// The schedule: a lane for each pool, and each run a block as high as its GPUs.
import { TIME_MARGIN, asText, axis, colour, nowLine, pattern, plot, timeAxis } from "./chart-style.js";

const ALL_LANES_PIXELS = 900;
const MOST_PIXELS_PER_GPU = 12;
const LEAST_LANE_PIXELS = 40;
const GAP_PIXELS = 12;
// The style sheet draws the key with the same ones.
const KIND_PATTERNS = { inference: "", training: "/", finetune: "\\", batch: ".", experiment: "|" };

// Lanes are laid out in pixels, from the top, with one scale for all GPUs.
function layOut(lanes) {
  const sizes = lanes.map((lane) => lane.blocks.reduce((top, block) => Math.max(top, block.floor + block.gpus), lane.gpus));
  const total = sizes.reduce((sum, size) => sum + size, 0);
  const room = Math.max(Math.min(ALL_LANES_PIXELS, 160 * lanes.length), LEAST_LANE_PIXELS * lanes.length);
  const scale = Math.min(MOST_PIXELS_PER_GPU, room / total);
  let bottom = 0;
  const placed = lanes.map((lane, index) => {
    const top = bottom + GAP_PIXELS / 2;
    const height = Math.max(LEAST_LANE_PIXELS, sizes[index] * scale);
    bottom = top + height + GAP_PIXELS / 2;
    const blocks = lane.blocks.map((block) => ({
      ...block,
      middle: top + height - (block.floor + block.gpus / 2) * scale,
      height: Math.max(1, block.gpus * scale),
    }));
    return { ...lane, top, height, blocks };
  });
  return { placed, pixels: bottom };
}

// A dotted line from where a job pauses to where it resumes.
function pauses(blocks) {
  const x = [];
  const y = [];
  const earlier = new Map();
  for (const block of blocks.toSorted((a, b) => a.start - b.start)) {
    const before = earlier.get(block.job);
    if (before) {
      x.push(before.end, block.start, null);
      y.push(before.middle, block.middle, null);
    }
    earlier.set(block.job, block);
  }
  const ink = colour("chart-ink");
  return { x, y, mode: "lines+markers", line: { color: ink, width: 1, dash: "dot" }, marker: { size: 4, color: ink }, opacity: 0.45, hoverinfo: "skip" };
}

const opacity = (block, hasMarked) => (hasMarked && !block.marked ? 0.25 : block.url ? 1 : 0.45);

// For blocks that look alike. Plotly would style each bar by itself, and give each a pattern of its own.
function bars(blocks, hasMarked) {
  const [{ kind, marked }] = blocks;
  const shade = colour(`kind-${kind}`);
  return {
    type: "bar",
    orientation: "h",
    base: blocks.map((block) => block.start),
    x: blocks.map((block) => block.end - block.start),
    y: blocks.map((block) => block.middle),
    width: blocks.map((block) => block.height),
    hovertext: blocks.map(({ lines: [first, ...rest] }) => [`<b>${asText(first)}</b>`, ...rest.map(asText)].join("<br>")),
    hoverinfo: "text",
    textposition: "none",
    opacity: opacity(blocks[0], hasMarked),
    marker: {
      color: shade,
      pattern: pattern(KIND_PATTERNS[kind], shade),
      line: { color: colour(marked ? "chart-ink" : "chart-paper"), width: marked ? 1.5 : 0.5 },
    },
  };
}

// One path for all lanes of a shade, since Plotly is slow with many shapes.
function grounds(lanes, time) {
  const byShade = Map.groupBy(lanes, (lane) => (lane.gpus ? "chart-lane" : `buy-${lane.purchase}`));
  return [...byShade].map(([shade, alike]) => ({
    type: "path", layer: "below", fillcolor: colour(shade), opacity: alike[0].gpus ? 1 : 0.12, line: { width: 0 },
    path: alike.map(({ top, height }) => `M0,${top}H${time.hours}V${top + height}H0Z`).join(""),
  }));
}

function laneLabel(lane) {
  const size = lane.gpus ? `${lane.gpus.toLocaleString("en")} GPUs` : "rented";
  const name = lane.name.length > 22 ? `${lane.name.slice(0, 10)}…${lane.name.slice(-11)}` : lane.name;
  return `<b>${asText(name)}</b>  <br>${size}  `;
}

export async function schedule(element, { axis: time, lanes }) {
  const { placed, pixels } = layOut(lanes);
  const blocks = placed.flatMap((lane) => lane.blocks);
  const marked = blocks.filter((block) => block.marked);
  const groups = [...Map.groupBy(blocks, (block) => `${block.kind} ${opacity(block, marked.length)} ${block.marked}`).values()];
  const now = nowLine(time);
  const pointers = marked.slice(0, 1).map((block) => ({
    x: (block.start + block.end) / 2, y: block.middle, ax: 0, ay: -32, text: asText(block.lines[0]), borderpad: 4,
    bgcolor: colour("chart-ink"), arrowcolor: colour("chart-ink"), font: { color: colour("chart-paper") },
  }));
  await plot(element, [...groups.map((group) => bars(group, marked.length)), pauses(blocks)], {
    height: pixels + TIME_MARGIN.t + TIME_MARGIN.b + 14,
    margin: { ...TIME_MARGIN, t: TIME_MARGIN.t + 14 },
    barmode: "overlay",
    hovermode: "closest",
    xaxis: timeAxis(time, { side: "top", ticklabelstandoff: 16 }),
    yaxis: axis({ range: [pixels, 0], showgrid: false, tickvals: placed.map((lane) => lane.top + lane.height / 2), ticktext: placed.map(laneLabel) }),
    shapes: [...grounds(placed, time), ...now.shapes],
    annotations: [...now.annotations, ...pointers],
  });
  element.on("plotly_click", ({ points: [point] }) => {
    const url = groups[point.curveNumber]?.[point.pointIndex].url;
    if (url) location.assign(url);
  });
  if (marked.length && location.hash === "#schedule") {
    history.replaceState(null, "", location.pathname + location.search);
    window.scrollTo(0, element.getBoundingClientRect().top + window.scrollY + marked[0].middle - window.innerHeight / 2);
  }
}
