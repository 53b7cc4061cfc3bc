// htmx appends to a job's log. This keeps its end in view, unless the reader has scrolled up.
const MOST_CHARACTERS = 1_000_000;
const log = () => document.getElementById("log");
const isAtEnd = () => log().scrollHeight - log().scrollTop - log().clientHeight < 8;
const showEnd = () => log()?.scrollTo({ top: log().scrollHeight, behavior: "instant" });

function dropOldLines() {
  const parts = [...log().querySelectorAll(".log-text")];
  let length = log().textContent.length;
  while (length > MOST_CHARACTERS && parts.length > 1) {
    length -= parts[0].textContent.length;
    parts.shift().remove();
    document.getElementById("log-earlier").hidden = false;
  }
}

export function followLog() {
  let isFollowing = false;
  showEnd();
  document.addEventListener("htmx:beforeSwap", ({ detail }) => {
    if (log()?.contains(detail.target)) isFollowing = isAtEnd();
  });
  document.addEventListener("htmx:afterSwap", () => {
    if (!isFollowing || !log()) return;
    isFollowing = false;
    dropOldLines();
    showEnd();
  });
}

// Carries the log, and the reader's place in it, over into a page's fresh content.
export function keepLog(fresh, replaceContent) {
  const card = document.getElementById("log-card");
  const top = card && !isAtEnd() ? log().scrollTop : null;
  if (card) fresh.querySelector("#log-card")?.replaceWith(card);
  replaceContent();
  if (!log()) return;
  htmx.process(log());
  if (top === null) showEnd();
  else log().scrollTop = top;
}
