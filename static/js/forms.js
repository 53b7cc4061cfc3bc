// The small helps in forms: fields that depend on a choice, filters that apply themselves, and confirmations.

// Keys step through a list or a date one value at a time, and each step would load a page.
const KEY_PAUSE_MS = 1000;
const LAST_FILTER = "last-filter";
const DOUBLE_CLICK_MS = 1000;
const sentAt = new WeakMap();
let usesKeys = false;
let pause;

function showChosenFields(form) {
  const choice = form.elements[form.dataset.switch].value;
  for (const part of form.querySelectorAll("[data-for]")) {
    part.hidden = !part.dataset.for.split(" ").includes(choice);
  }
}

function applyFilter(field) {
  if (usesKeys && document.activeElement.form === field.form) sessionStorage.setItem(LAST_FILTER, document.activeElement.name);
  field.form.requestSubmit();
}

export function setUpForms() {
  document.querySelectorAll("form[data-switch]").forEach(showChosenFields);
  const name = sessionStorage.getItem(LAST_FILTER);
  sessionStorage.removeItem(LAST_FILTER);
  if (name) document.querySelector(`[data-submit-on-change] [name="${CSS.escape(name)}"]`)?.focus();
  for (const field of document.querySelectorAll("details .is-invalid")) field.closest("details").open = true;
  document.querySelector("form[method=post] .is-invalid")?.focus();
}

document.addEventListener("keydown", () => (usesKeys = true));
document.addEventListener("pointerdown", () => (usesKeys = false));

// An error is about what was sent, not about what is being typed in its place.
document.addEventListener("input", ({ target }) => {
  if (!target.matches(".is-invalid")) return;
  target.classList.remove("is-invalid");
  target.removeAttribute("aria-invalid");
  document.getElementById(`${target.id}_error`)?.remove();
});

document.addEventListener("change", ({ target }) => {
  if (target.form?.dataset.switch) showChosenFields(target.form);
  if (target.form && "submitOnChange" in target.form.dataset) {
    clearTimeout(pause);
    pause = setTimeout(applyFilter, usesKeys && target.type !== "search" ? KEY_PAUSE_MS : 0, target);
  }
});

document.addEventListener("submit", (event) => {
  const form = event.target;
  if (form.method !== "post") return;
  // A browser sends a date without its time, or a number that it cannot read, as an empty field.
  const unfinished = [...form.elements].find((field) => field.validity?.badInput && field.offsetParent);
  const isSecondClick = event.timeStamp - (sentAt.get(form) ?? -Infinity) < DOUBLE_CLICK_MS;
  const question = event.submitter?.dataset.confirm ?? form.dataset.confirm;
  unfinished?.reportValidity();
  if (unfinished || isSecondClick || (question && !confirm(question))) event.preventDefault();
  else sentAt.set(form, event.timeStamp);
});

// The rows of a Django formset. A removed row leaves a gap in the numbers, which the server reads as empty.
document.addEventListener("click", ({ target }) => {
  const list = target.closest("[data-rows]");
  if (!list) return;
  if (target.closest("[data-remove-row]")) {
    target.closest("[data-row]").remove();
    list.querySelector("[data-add-row]").focus();
  } else if (target.closest("[data-add-row]")) {
    const total = list.querySelector("[name$=-TOTAL_FORMS]");
    list.insertAdjacentHTML("beforeend", list.querySelector("template").innerHTML.replaceAll("__prefix__", total.value++));
    list.lastElementChild.querySelector("input, select").focus();
  }
});
