// Colours the racks with the jobs that are on them at the slider's time.

import { count as counted, showIdleNodes } from "./idle-nodes.js";

let chosenSlot = null; // Kept when a new plan refreshes the page.
const format = (gpus) => gpus.toLocaleString("en", { maximumFractionDigits: 2 });

function jobLink(run, map, day) {
  const link = document.createElement("a");
  link.className = `kind-${run.kind}${run.url ? "" : " foreign"}`;
  link.href = `${map.dataset.schedule}?day=${day}&job=${run.job}#schedule`;
  link.title = link.ariaLabel = run.lines.join("\n");
  link.tabIndex = -1;
  return link;
}

// The top of a rack, as high as the GPUs that are out of service. Jobs that may finish there push it out.
function outOfService({ kind, gpus }, rack) {
  const part = Object.assign(document.createElement("i"), { className: `unavailable-${kind}` });
  part.style.height = `${(100 * gpus) / rack.dataset.gpus}%`;
  return part;
}

function unavailableLine({ kind, lines }) {
  const line = Object.assign(document.createElement("li"), { title: lines.join("\n") });
  line.append(Object.assign(document.createElement("span"), { className: `dot unavailable-${kind}` }), lines[0]);
  return line;
}

// A pool holds hundreds of jobs, so it is one tab stop, and the arrow keys move inside it.
function moveInPool(event) {
  const step = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1 }[event.key];
  const links = [...(event.target.closest(".racks")?.querySelectorAll("a") ?? [])];
  const next = step && !event.altKey && links[links.indexOf(event.target) + step];
  if (!next) return;
  event.preventDefault();
  [event.target.tabIndex, next.tabIndex] = [-1, 0];
  next.focus();
}

function show(map, use, slot) {
  const nowSlot = use.axis.now === null ? null : Math.floor(use.axis.now * 4);
  const hours = slot === nowSlot ? use.axis.now : slot / 4;
  const isOn = ({ start, end }) => start <= hours && hours < end;
  const runs = use.runs.filter(isOn);
  const down = new Set(use.outages.filter(isOn).map((outage) => outage.rack));
  const shares = Map.groupBy(runs.flatMap((run) => run.racks.map(([rack, gpus]) => ({ run, rack, gpus }))), (share) => share.rack);
  map.querySelector("output").value = map.querySelector("input").ariaValueText = slot === nowSlot ? "Now" : use.axis.slots[slot];

  for (const site of map.querySelectorAll("[data-site]")) {
    const total = { busy: 0, size: 0 };
    for (const pool of site.querySelectorAll("[data-pool]")) {
      const here = runs.filter((run) => run.pool === Number(pool.dataset.pool));
      const count = { busy: here.reduce((sum, run) => sum + run.gpus, 0), size: 0 };
      const spans = use.unavailable[pool.dataset.pool].filter(isOn);
      const outages = spans.flatMap(({ kind, racks }) => racks.map(([rack, gpus]) => ({ kind, rack, gpus })));
      pool.querySelector("[data-unavailable]")?.replaceChildren(...spans.map(unavailableLine));
      for (const rack of pool.querySelectorAll("[data-rack]")) {
        const id = Number(rack.dataset.rack);
        const outage = outages.find((each) => each.rack === id); // The most serious comes first.
        const isRestricted = outage?.kind === "restricted";
        rack.classList.toggle("absent", down.has(id) && !outage);
        rack.title = rack.dataset.name;
        if (down.has(id)) rack.title += ", out of service";
        else if (outage) rack.title += `, ${counted(outage.gpus, "GPU")} ${isRestricted ? "restricted" : "down or drained"}`;
        if (!down.has(id)) count.size += rack.dataset.gpus - (outage && !isRestricted ? outage.gpus : 0);
        rack.firstElementChild.replaceChildren(
          ...(shares.get(id) ?? []).map(({ run, gpus }) => {
            const link = jobLink(run, map, use.day);
            link.title += `\nRack ${rack.title}`;
            link.style.height = `${(100 * gpus) / rack.dataset.gpus}%`;
            return link;
          }),
        );
        if (outage) rack.firstElementChild.append(outOfService(outage, rack));
      }
      pool.querySelector("[data-rented]")?.replaceChildren(
        ...here.map((run) => Object.assign(jobLink(run, map, use.day), { textContent: format(run.gpus) })),
      );
      pool.querySelector(".racks a")?.setAttribute("tabindex", 0);
      const nodes = use.nodes[pool.dataset.pool];
      // Drained GPUs are in service while a job still runs on them.
      if (outages.length) count.size = Math.max(count.size, nodes?.inService?.[slot] ?? 0, Math.ceil(count.busy));
      describe(pool, count);
      describeNodes(pool, nodes, slot);
      total.busy += count.busy;
      total.size += count.size;
    }
    describe(site, total);
  }
  showIdleNodes(map.querySelector("[data-idle-nodes]"), use, hours);
}

function describeNodes(pool, nodes, slot) {
  const line = pool.querySelector("[data-nodes]");
  if (!line) return;
  const parts = nodes?.empty[slot] === undefined ? [] : [
    `${counted(nodes.empty[slot], "node")} empty`,
    `${counted(nodes.stranded[slot], "GPU")} stranded`,
    nodes.shared && `${counted(nodes.shared, "node")} set aside for sharing`,
  ];
  line.textContent = parts.filter(Boolean).join(" · ");
}

function describe(part, { busy, size }) {
  const isOwn = part.querySelector("[data-rack]");
  part.querySelector("[data-busy]").textContent = isOwn ? `${format(busy)} of ${format(size)} busy` : `${format(busy)} rented`;
}

export function drawFleetMap() {
  const map = document.querySelector("[data-fleet-map]");
  if (!map) return;
  const use = JSON.parse(document.getElementById(map.dataset.source).textContent);
  const slider = map.querySelector("input[type=range]");
  slider.max = use.axis.slots.length - 2;
  slider.value = chosenSlot ?? Math.floor((use.axis.now ?? 12) * 4);
  map.addEventListener("keydown", moveInPool);
  slider.addEventListener("input", () => show(map, use, (chosenSlot = slider.valueAsNumber)));
  show(map, use, slider.valueAsNumber);
}
