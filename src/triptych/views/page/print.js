// Divides the view among printed pages, so that no part is torn and no page is nearly empty.

/** Inside the margins that paper.css sets, this many pixels fit on both A4 and Letter. */
const PAGE = { width: 700, height: 940 };
const ZOOMS = [1, 0.9, 0.8, 0.75];
const LEAST_FILL = 0.3;

/** A smaller zoom lays the sheet out wider, so that it still fills the paper's width. */
function zoomTo(sheet, panels, zoom) {
  Object.assign(sheet.style, { zoom, width: `${PAGE.width / zoom}px` });
  for (const panel of panels) panel.matrix.resize();
}

/** Returns how full each page is, if a new one begins at each of these elements. */
function fills(sheet, breaks) {
  const tops = [sheet, ...breaks].map((each) => each.getBoundingClientRect().top);
  const { bottom, width } = sheet.getBoundingClientRect();
  const height = (PAGE.height * width) / PAGE.width;
  return tops.map((top, page) => ((tops[page + 1] ?? bottom) - top) / height);
}

/** Takes the fewest pages, at the largest size that allows them. A text too long for any of these just runs on. */
function paginate(sheet, panels) {
  const [settings, matrix] = [".settings", ".matrix:not([hidden])"].map((part) => sheet.querySelector(part));
  for (const breaks of [[], [settings], [matrix], [settings, matrix]]) {
    if (breaks.includes(null)) continue;
    for (const zoom of ZOOMS) {
      zoomTo(sheet, panels, zoom);
      const least = breaks.length ? LEAST_FILL : 0;
      if (fills(sheet, breaks).every((fill) => least <= fill && fill <= 1)) {
        for (const each of breaks) each.classList.add("new-page");
        return;
      }
    }
  }
}

function unpaginate(sheet) {
  sheet.removeAttribute("style");
  for (const each of sheet.querySelectorAll(".new-page")) each.classList.remove("new-page");
}
