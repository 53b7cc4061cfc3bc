// The banner polls the server. When it names a newer plan, the page's content is fetched again.
import { rememberPlace } from "./keyboard.js";
import { keepLog } from "./log.js";

const content = () => document.getElementById("content");
const banner = () => document.getElementById("banner");
let refreshing = false;
let hasInput = false;

async function refresh(setUp) {
  if (refreshing || hasInput || document.hidden) return;
  refreshing = true;
  try {
    const response = await fetch(location.href);
    const fresh = new DOMParser().parseFromString(await response.text(), "text/html").getElementById("content");
    if (!fresh || hasInput) return;
    if (fresh.querySelector("[data-chart]") && !window.Plotly) return location.reload();
    const { scrollY } = window;
    const restorePlace = rememberPlace(content());
    content().querySelectorAll(".js-plotly-plot").forEach((chart) => Plotly.purge(chart));
    keepLog(fresh, () => content().replaceWith(fresh));
    setUp();
    restorePlace(fresh);
    window.scrollTo({ top: scrollY, behavior: "instant" });
  } catch {
    // The server is away; the next poll tries again.
  } finally {
    refreshing = false;
  }
}

export function keepCurrent(setUp) {
  let shown;
  let restorePlace;

  function catchUp() {
    const isOutdated = banner() && "live" in content().dataset && banner().dataset.plan !== content().dataset.plan;
    document.getElementById("outdated").hidden = !(isOutdated && hasInput);
    if (isOutdated || content().querySelector("[data-refresh]")) refresh(setUp);
  }

  document.addEventListener("htmx:beforeSwap", ({ detail }) => {
    if (detail.target !== banner() || !detail.shouldSwap) return;
    // A screen reader would read the same alert out at every poll. Only the CSRF token's mask always differs.
    const answer = detail.serverResponse.replaceAll(/name="csrfmiddlewaretoken" value="\w+"/g, "");
    detail.shouldSwap = answer !== shown;
    shown = answer;
    if (detail.shouldSwap) restorePlace = rememberPlace(banner());
    else catchUp();
  });

  document.addEventListener("htmx:afterSwap", () => {
    if (banner()) restorePlace?.(banner());
    restorePlace = null;
  });
  document.addEventListener("htmx:afterSettle", catchUp);

  // A refresh would throw away what someone is typing.
  document.addEventListener("input", ({ target }) => (hasInput ||= Boolean(target.form) && content().contains(target)));
}
