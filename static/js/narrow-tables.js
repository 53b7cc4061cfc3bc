// On a phone, a table that does not fit becomes a list of small cards, with each cell's heading beside it.

const PHONE = matchMedia("(max-width: 700px)");
const SENTENCE_LENGTH = 45;
// These are read across and down, so they scroll instead.
const GRIDS = ".report, .breakdown, .typed-lines, .chart-table *, [data-idle-nodes] *";

const textOf = (cell) => cell.textContent.trim().replaceAll(/\s+/g, " ");

function stack(table) {
  const headings = [...(table.tHead?.rows[0].cells ?? [])].map((cell) => (cell.querySelector(".visually-hidden") ? "" : textOf(cell)));
  const title = headings.findIndex(Boolean);
  for (const cell of table.querySelectorAll("tbody td")) {
    const text = textOf(cell);
    cell.classList.toggle("blank", ["", "–"].includes(text) && !cell.querySelector("input, div"));
    if (cell.cellIndex > title && headings[cell.cellIndex] && text.length < 2 * SENTENCE_LENGTH) cell.dataset.label = headings[cell.cellIndex];
  }
  table.classList.add("stacked");
}

export function fitTables() {
  const tables = [...document.querySelectorAll(".table-responsive > table")].filter((table) => !table.matches(GRIDS));
  for (const table of tables) table.classList.remove("stacked");
  if (!PHONE.matches) return;
  const hasSentences = (table) => table.rows[0]?.cells.length > 1 && [...table.querySelectorAll("td")].some((cell) => textOf(cell).length > SENTENCE_LENGTH);
  tables.filter((table) => table.offsetWidth > table.parentElement.clientWidth || hasSentences(table)).forEach(stack);
}

PHONE.addEventListener("change", fitTables);
