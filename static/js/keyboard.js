// Lets keys reach what scrolls, and keeps the reader's place when a part of the page is replaced.

const SCROLLERS = ".table-responsive, .chart-frame, pre";
const FOCUSABLE = `a[href], button, input:not([type=hidden]), select, textarea, summary, ${SCROLLERS}`;

// Only what overflows is a tab stop.
function mark(scroller) {
  if (scroller.scrollWidth > scroller.clientWidth || scroller.scrollHeight > scroller.clientHeight + 1) {
    const title = scroller.closest(".card")?.querySelector("h2") ?? document.querySelector("h1");
    Object.assign(scroller, { tabIndex: 0, role: "group", ariaLabel: title.textContent.trim() });
  } else if (scroller !== document.activeElement) {
    for (const name of ["tabindex", "role", "aria-label"]) scroller.removeAttribute(name);
  }
}

const sizes = new ResizeObserver((changes) => changes.forEach(({ target }) => mark(target)));

export function markScrollers() {
  sizes.disconnect();
  for (const scroller of document.querySelectorAll(SCROLLERS)) sizes.observe(scroller);
}

// Rows come and go between two plans, so an element is known by what it does, and only then by its position.
const purpose = (element) => [element.tagName, element.getAttribute("href"), element.form?.getAttribute("action"), element.name].join(" ");
const all = (part, selector) => [...part.querySelectorAll(selector)];
const alike = (part, wanted) => all(part, FOCUSABLE).filter((element) => purpose(element) === wanted);

// Returns a function that gives the part's successor the same focus, open details and scroll positions.
export function rememberPlace(part) {
  const focused = part.contains(document.activeElement) ? document.activeElement : null;
  const wanted = focused && purpose(focused);
  const [among, position] = [alike(part, wanted), all(part, FOCUSABLE)].map((elements) => elements.indexOf(focused));
  const opened = all(part, "details").map((details) => details.open);
  const scrolled = all(part, SCROLLERS).map(({ scrollLeft, scrollTop }) => [scrollLeft, scrollTop]);
  return (successor) => {
    all(successor, "details").forEach((details, index) => {
      if (!opened[index]) return;
      details.open = true;
      details.dispatchEvent(new Event("toggle")); // The browser's own comes too late for what follows.
    });
    all(successor, SCROLLERS).forEach((scroller, index) => scroller.scrollTo(...(scrolled[index] ?? [0, 0])));
    if (!focused) return;
    const [same, others] = [alike(successor, wanted), all(successor, FOCUSABLE)];
    // Never another row's button: Enter would then do what nobody meant.
    const target = same[among] ?? same[0] ?? others.slice(0, position + 1).findLast((element) => element.matches("a")) ?? document.querySelector("main");
    if (target.matches(SCROLLERS)) mark(target);
    target.focus({ preventScroll: true });
  };
}
