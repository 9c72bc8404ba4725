"use strict";

const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const dialog = document.querySelector("dialog");
const chooser = document.getElementById("baseline");
const swapped = all("#conclusion, #verdicts");
const ownParts = Object.fromEntries(swapped.map((part) => [part.id, part.innerHTML]));

async function unpacked(text) {
  const bytes = Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

async function showBaseline() {
  const option = chooser.selectedOptions[0];
  const parts = option.dataset.parts ? await unpacked(option.dataset.parts) : ownParts;
  if (!option.selected) return; // Another was chosen in the meantime.
  const wasOpen = new Map(all("details[id]").map((details) => [details.id, details.open]));
  for (const part of swapped) part.innerHTML = parts[part.id];
  for (const task of all(".task")) task.open = wasOpen.get(task.id) ?? task.open;
  makeTabStop(document.querySelector(".matrix a"));
}

// The table of verdicts is one stop for Tab, and the arrow keys move within it.
function makeTabStop(chosen) {
  for (const link of all(".matrix a")) link.tabIndex = link === chosen ? 0 : -1;
}

function moveInMatrix(event) {
  const step = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] }[event.key];
  let cell = event.target.closest(".matrix td");
  if (!step || !cell || event.altKey || event.metaKey) return;
  event.preventDefault();
  const rows = cell.closest("table").rows;
  do cell = rows[cell.parentElement.rowIndex + step[0]]?.cells[cell.cellIndex + step[1]];
  while (cell && !cell.querySelector("a"));
  if (!cell) return;
  makeTabStop(cell.querySelector("a"));
  cell.querySelector("a").focus();
}

// Shows a row of "Task by task" above the page, so that the reader keeps their place.
function showCell(link) {
  const row = document.getElementById(link.hash.slice(1));
  const [task, score] = [row.closest(".task"), row.closest(".score")];
  const [description, meaning, heads, evidence] = [
    task.querySelector(".description"),
    score.querySelector(".meaning"),
    score.querySelector(".heads"),
    row.querySelector(".evidence"),
  ].map((part) => part.cloneNode(true));
  const lines = [...new Set([score.querySelector("summary"), row.querySelector("summary")])].map((summary) =>
    Object.assign(document.createElement("div"), { className: summary.className, innerHTML: summary.innerHTML }),
  );
  dialog.querySelector("h2").textContent = score.querySelector("h4").textContent;
  dialog.lastElementChild.replaceChildren(description, meaning, heads, ...lines, evidence);
  dialog.showModal();
}

async function copy(button) {
  const code = button.previousElementSibling;
  try {
    await navigator.clipboard.writeText(code.textContent);
    button.textContent = "Copied";
  } catch {
    getSelection().selectAllChildren(code); // A page that is framed, or served without TLS, has no clipboard.
    button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
  }
  setTimeout(() => (button.textContent = "Copy"), 2000);
}

function toggleLine(button) {
  const isChosen = button.getAttribute("aria-pressed") !== "true";
  for (const other of all(`[data-line="${button.dataset.line}"]`)) other.setAttribute("aria-pressed", isChosen);
  for (const line of all(`.line.line-${button.dataset.line}`)) line.classList.toggle("chosen", isChosen);
}

document.addEventListener("click", (event) => {
  const target = event.target.closest(".opens, .copy, [data-line]");
  if (event.target === dialog) dialog.close();
  else if (target?.matches(".copy")) copy(target);
  else if (target?.matches("[data-line]")) toggleLine(target);
  else if (target) {
    event.preventDefault();
    showCell(target);
  }
});
document.addEventListener("keydown", moveInMatrix);
chooser?.addEventListener("change", showBaseline);

addEventListener("beforeprint", () => {
  const closed = all(".task:not([open]), .settings:not([open])");
  for (const details of closed) details.open = true;
  addEventListener("afterprint", () => closed.forEach((details) => (details.open = false)), { once: true });
});

document.documentElement.classList.add("scripted");
makeTabStop(document.querySelector(".matrix a"));
