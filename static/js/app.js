// What every page does: draw itself, keep itself current, and open its menu.
import { drawCharts, setUpChartTables } from "./charts.js";
import { drawFleetMap } from "./fleet-map.js";
import { setUpForms } from "./forms.js";
import { markScrollers } from "./keyboard.js";
import { keepCurrent } from "./live.js";
import { followLog } from "./log.js";
import { fitTables } from "./narrow-tables.js";
import "./sent-forms.js";

function setUp() {
  setUpForms();
  fitTables();
  drawCharts();
  setUpChartTables();
  drawFleetMap();
  markScrollers();
}

const menuButton = document.getElementById("menu-button");
const showMenu = (isShown) => (menuButton.ariaExpanded = String(isShown));
menuButton.addEventListener("click", () => showMenu(menuButton.ariaExpanded === "false"));

document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && menuButton.ariaExpanded === "true") {
    showMenu(false);
    menuButton.focus();
  }
  const isTyping = event.target.matches("textarea, select, input:not([type=checkbox], [type=radio], [type=range])");
  if (event.key === "/" && !isTyping && !event.ctrlKey && !event.metaKey) {
    event.preventDefault();
    const ofList = document.querySelector("main input[type=search]");
    if (!ofList && menuButton.offsetParent) showMenu(true);
    const search = ofList ?? document.querySelector("#menu input[type=search]");
    search.focus();
    search.select();
  }
});

document.querySelector("[data-toggle-theme]").addEventListener("click", () => {
  const root = document.documentElement.dataset;
  root.bsTheme = root.bsTheme === "dark" ? "light" : "dark";
  localStorage.setItem("theme", root.bsTheme);
  drawCharts();
});

document.addEventListener("click", (event) => event.target.closest("[data-print]") && print());

// Paper is white, whatever the screen's theme.
addEventListener("beforeprint", () => {
  const root = document.documentElement.dataset;
  if (root.bsTheme !== "dark") return;
  const show = (theme) => {
    root.bsTheme = theme;
    drawCharts();
  };
  show("light");
  addEventListener("afterprint", () => show("dark"), { once: true });
});

setUp();
keepCurrent(setUp);
followLog();
