// Lets the mouse, a finger or the keyboard choose one of several things.

function radio(group, name, choose) {
  const input = Object.assign(element("input"), { type: "radio", name: group });
  input.addEventListener("change", choose);
  const label = Object.assign(element("label"), { title: name });
  label.append(input, name);
  return label;
}

/** Finds the cell in the next line above or below that is nearest to this one. */
function inNextLine(cells, place, direction) {
  const box = (n) => cells[n].getClientRects()[0];
  const isOffLine = (n, from) => Math.abs(box(n).top - box(from).top) > box(from).height / 2;
  const distance = (n) => Math.abs(box(n).left + box(n).width / 2 - box(place).left - box(place).width / 2);
  let first = place;
  while (cells[first] && !isOffLine(first, place)) first += direction;
  let best = first;
  for (let n = first; cells[n] && !isOffLine(n, first); n += direction) if (distance(n) < distance(best)) best = n;
  return best;
}

/** Makes the cells one stop for Tab, among which a click, Enter, Space or an arrow key chooses. */
function choosable(cells, choose) {
  cells.forEach((cell, place) => {
    Object.assign(cell, { role: "radio", tabIndex: -1 });
    cell.addEventListener("click", () => choose(place));
    cell.addEventListener("keydown", (event) => {
      const forward = getComputedStyle(cell.parentElement).direction === "rtl" ? -1 : 1;
      const move = {
        Enter: () => place,
        " ": () => place,
        ArrowRight: () => place + forward,
        ArrowLeft: () => place - forward,
        ArrowDown: () => inNextLine(cells, place, 1),
        ArrowUp: () => inNextLine(cells, place, -1),
        Home: () => 0,
        End: () => cells.length - 1,
      }[event.key];
      if (!move || event.altKey || event.ctrlKey || event.metaKey) return;
      event.preventDefault();
      const next = move();
      if (!cells[next]) return;
      choose(next);
      cells[next].focus();
    });
  });
}

/** If none is chosen, Tab still stops at the first. */
function markChosen(cells, chosen) {
  cells.forEach((cell, place) => {
    Object.assign(cell, { ariaChecked: String(place === chosen), tabIndex: place === Math.max(0, chosen) ? 0 : -1 });
  });
}
