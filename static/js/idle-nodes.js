// Lists the nodes that have nothing to do from a time on, and for how long.

export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

function duration(hours) {
  const minutes = Math.round(hours * 60);
  return [minutes >= 60 && `${Math.floor(minutes / 60)} h`, minutes % 60 && `${minutes % 60} min`].filter(Boolean).join(" ");
}

function row(rests, hours, template) {
  const [{ pool, end, until, open, shared }] = rests;
  const names = rests.flatMap((rest) => rest.nodes).sort((a, b) => a.localeCompare(b, "en", { numeric: true }));
  const line = template.content.cloneNode(true);
  const texts = {
    pool,
    nodes: count(names.length, "node"),
    names: names.join(", "),
    gpus: rests.reduce((sum, rest) => sum + rest.gpus, 0).toLocaleString("en"),
    length: `${open ? "at least " : ""}${duration(end - hours)}`,
    until: open ? `${until} or later` : until,
    use: shared ? "Given back for whole-GPU jobs" : "Powered down",
  };
  for (const cell of line.querySelectorAll("[data-cell]")) cell.textContent = texts[cell.dataset.cell];
  return line;
}

export function showIdleNodes(card, use, hours) {
  const rests = use.rests.filter((rest) => rest.start <= hours && rest.end - hours >= use.shortestRest);
  const groups = [...Map.groupBy(rests, (rest) => `${rest.pool} ${rest.end} ${rest.shared}`).values()];
  groups.sort(([a], [b]) => b.end - a.end);
  const nodes = rests.reduce((sum, rest) => sum + rest.nodes.length, 0);
  card.querySelector("tbody").replaceChildren(...groups.map((group) => row(group, hours, card.querySelector("template"))));
  card.querySelector("[data-table]").hidden = !nodes;
  card.querySelector("[data-summary]").textContent = `${nodes ? count(nodes, "node") : "None"} empty for an hour or more`;
}
