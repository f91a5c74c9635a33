// Filters, paginates and opens the rows that run_page.py embeds. The URL's fragment is the only state, so that Back and
// reload restore the page.

const PAGE_SIZE = 50;
const MAX_COLOR_STRENGTH = 0.7; // keeps dark text legible on a chip
const THUMBNAIL_MARKER_COUNT = 2;
const UNDECIDED_FILTER = "not-decided";

const getElement = (id) => document.getElementById(id);
const run = JSON.parse(getElement("run").textContent);
// The inverse of _pack_entry in run_page.py. An error has no classes.
const entries = run.entries.map(([name, statusIndex, content, details], index) => {
  const isError = typeof content === "string";
  const classes = isError ? [] : content.map(([labelIndex, score, items]) => ({ labelIndex, score, items }));
  return { index, name, status: run.statuses[statusIndex], classes, error: isError && content, details };
});
const totalStatusCounts = countKeys(entries, getStatusKeys);
const totalLabelCounts = countKeys(entries, getLabelKeys);
let renderedTableState;

function getStatusKeys({ status }) {
  return status.isUndecided ? [status.key, UNDECIDED_FILTER] : [status.key];
}

function getLabelKeys({ classes }) {
  return classes.map(({ labelIndex }) => String(labelIndex));
}

function countKeys(selectedEntries, getKeys) {
  const counts = new Map();
  for (const entry of selectedEntries) for (const key of getKeys(entry)) counts.set(key, (counts.get(key) ?? 0) + 1);
  return counts;
}

// Returns the fragment's fields. An invalid value counts as absent.
function readState() {
  const fields = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  return {
    class: totalLabelCounts.has(fields.class) ? fields.class : "",
    status: totalStatusCounts.has(fields.status) ? fields.status : "",
    search: fields.search ?? "",
    page: Math.max(parseInt(fields.page) || 0, 0),
    row: entries[Number(fields.row || NaN)]?.classes.length ? fields.row : "",
  };
}

function formatFragment(changes) {
  return `#${new URLSearchParams(Object.entries({ ...readState(), ...changes }).filter(([, value]) => value))}`;
}

function updateState(changes, { replace = false } = {}) {
  history[replace ? "replaceState" : "pushState"](null, "", formatFragment(changes));
  render();
}

function formatCount(count) {
  return count.toLocaleString("en");
}

function formatScore(score) {
  return score > 0.999 ? ">99.9%" : `${(100 * score).toFixed(1)}%`;
}

function formatValue(value) {
  return `${value > 0 ? "+" : ""}${value.toFixed(2)}`;
}

function computeColor(value) {
  const strength = MAX_COLOR_STRENGTH * Math.min(Math.abs(value) / run.colorLimit, 1);
  const color = value >= 0 ? run.positiveColor : run.negativeColor;
  return `rgb(${color.map((channel) => Math.round(255 + strength * (channel - 255)))})`;
}

function createChip([identifier, value]) {
  const text = `${formatValue(value)} ${run.itemTitles[identifier]}`;
  return createElement("span", { className: "chip", style: `background:${computeColor(value)}` }, text);
}

// Returns one marker for each item of each class, in the order of their numbers.
function createMarkers({ classes, details }) {
  const items = classes.flatMap(({ labelIndex, items }) => items.map((item) => [labelIndex, ...item]));
  const maxMagnitude = Math.max(run.minFullStrengthValue, ...items.map(([, , value]) => Math.abs(value)));
  return items.map(([labelIndex, identifier, value], index) => ({
    labelIndex,
    identifier,
    value,
    number: index + 1,
    strength: Math.abs(value) / maxMagnitude,
    color: `rgb(${run.palette[index % run.palette.length]})`,
    ...details?.shapes[index],
  }));
}

// Each cell is a string, a node, or an array of nodes.
function createTableRow(...cells) {
  return createElement("tr", {}, ...cells.map((cell) => createElement("td", {}, ...[cell].flat())));
}

function createEntryRow(entry) {
  const { name, status, classes, details } = entry;
  const statusText = createElement("span", { className: status.isUndecided ? "undecided" : "" }, status.text);
  if (!classes.length) {
    const message = createElement("span", { className: "error-message" }, entry.error);
    return createTableRow("", name, "", "", statusText, message);
  }
  const createLines = (createLine) => classes.map((result) => createElement("div", {}, ...createLine(result)));
  const link = createElement("a", { href: formatFragment({ row: String(entry.index) }) }, name);
  const row = createTableRow(
    details ? createImageView(details, null, createMarkers(entry).slice(0, THUMBNAIL_MARKER_COUNT), name) : "",
    link,
    createLines(({ labelIndex }) => [run.labels[labelIndex]]),
    createLines(({ score }) => [formatScore(score)]),
    statusText,
    createLines(({ labelIndex, items }) => [
      classes.length > 1 ? `${run.labels[labelIndex]}: ` : "",
      ...(items.length || !run.unit ? items.map(createChip) : ["no evidence"]),
    ]),
  );
  row.onclick = (event) => event.target === link || link.click();
  return row;
}

function createItemRow(marker, markers, details) {
  const { identifier, value, color, strength } = marker;
  const barStyle = `width:${100 * strength}%;background:rgb(${value < 0 ? run.negativeColor : run.positiveColor})`;
  const valueText = createElement("b", {}, formatValue(value), marker.error ? ` ± ${marker.error.toFixed(2)}` : "");
  const strip = run.patchStrips[identifier];
  const row = createElement(
    "div",
    { className: "item", tabIndex: 0 },
    createElement("b", { className: "badge", style: `background:${color}` }, marker.number),
    details ? createImageView(details, marker.crop, [{ ...marker, strength: 1 }], `Region ${marker.number}`) : "",
    strip ? createPatchViews(strip, color) : "",
    createElement(
      "div", { className: "value" }, createElement("i", { style: barStyle }), valueText, ` ${run.itemTitles[identifier]}`,
    ),
  );
  const dimOthers = (isDimmed) => {
    for (const other of markers) other.element?.classList.toggle("dimmed", isDimmed && other !== marker);
  };
  row.onmouseenter = row.onfocus = () => dimOthers(true);
  row.onmouseleave = row.onblur = () => dimOthers(false);
  return row;
}

function renderExplanation(entry) {
  const { name, status, classes, details } = entry;
  const markers = createMarkers(entry);
  const sections = classes.flatMap(({ labelIndex, score }) => {
    const ownMarkers = markers.filter((marker) => marker.labelIndex === labelIndex);
    return [
      createElement("h3", {}, `${run.labels[labelIndex]}: ${formatScore(score)}`),
      createElement("small", {}, ownMarkers.length ? run.itemHeading : "There is no evidence for this class."),
      ...ownMarkers.map((marker) => createItemRow(marker, markers, details)),
    ];
  });
  const view = details ? createImageView(details, null, markers, name, 3) : "";
  if (details) addBadges(view, markers, details.size);
  const notes = details?.notes ?? [run.missingImageNote];
  getElement("explanation-title").textContent = name;
  getElement("explanation-body").replaceChildren(
    createElement("p", { className: status.isUndecided ? "warning" : "" }, `Status: ${status.text}`),
    createElement("div", { className: "columns" }, view, createElement("div", {}, ...sections)),
    ...notes.map((note) => createElement("p", {}, note)),
  );
}

function createClassSection(labelIndex) {
  const chips = run.topPrototypes[labelIndex].map(([prototype, meanValue]) => {
    const chip = createChip([prototype, meanValue]);
    if (run.patchStrips[prototype]) chip.prepend(createPatchViews(run.patchStrips[prototype], `rgb(${run.palette[0]})`));
    return chip;
  });
  const heading = `${run.labels[labelIndex]} (${formatCount(totalLabelCounts.get(String(labelIndex)))})`;
  return createElement("section", {}, createElement("h3", {}, heading), ...chips);
}

// The sections are built only while they are visible, since a model can have a thousand classes.
function renderClasses() {
  const details = getElement("classes");
  const selectedLabel = readState().class;
  const labelIndices = selectedLabel ? [Number(selectedLabel)] : [...run.labels.keys()];
  details.querySelector("div").replaceChildren(...(details.open ? labelIndices.map(createClassSection) : []));
}

// Each option's count is the number of rows that selecting it would show, given the other filters.
function renderSelect(select, value, names, selectedEntries, getKeys) {
  const counts = countKeys(selectedEntries, getKeys).set("", selectedEntries.length);
  [["", "All"], ...names].forEach(([key, name], index) => {
    if (!select.options[index]) select.add(new Option("", key));
    select.options[index].text = `${name} (${formatCount(counts.get(key) ?? 0)})`;
  });
  select.value = value;
}

function listStatusFilters() {
  const names = run.statuses.map(({ key, text }) => [key, text]);
  return [[UNDECIDED_FILTER, "not decided, for any reason"], ...names].filter(([key]) => totalStatusCounts.has(key));
}

function renderTable(state) {
  const query = state.search.toLowerCase();
  const hasLabel = (entry) => !state.class || getLabelKeys(entry).includes(state.class);
  const hasStatus = (entry) => !state.status || getStatusKeys(entry).includes(state.status);
  const named = entries.filter((entry) => entry.name.toLowerCase().includes(query));
  const labelNames = run.labels.map((label, index) => [String(index), label]);
  renderSelect(getElement("class"), state.class, labelNames, named.filter(hasStatus), getLabelKeys);
  renderSelect(getElement("status"), state.status, listStatusFilters(), named.filter(hasLabel), getStatusKeys);
  getElement("search").value = state.search;

  const matches = named.filter((entry) => hasLabel(entry) && hasStatus(entry));
  const lastPage = Math.max(Math.ceil(matches.length / PAGE_SIZE) - 1, 0);
  const page = Math.min(state.page, lastPage);
  const start = page * PAGE_SIZE;
  const end = Math.min(start + PAGE_SIZE, matches.length);
  getElement("rows").tBodies[0].replaceChildren(...matches.slice(start, end).map(createEntryRow));
  getElement("count").textContent = matches.length
    ? `${formatCount(start + 1)} to ${formatCount(end)} of ${formatCount(matches.length)}`
    : "No rows match.";
  getElement("previous").onclick = () => page > 0 && updateState({ page: page - 1 });
  getElement("next").onclick = () => page < lastPage && updateState({ page: page + 1 });
  renderClasses();
}

function render() {
  const { row, ...tableState } = readState();
  // The table is retained while a row is open, so that the focus can return to it.
  if (JSON.stringify(tableState) !== renderedTableState) renderTable(tableState);
  renderedTableState = JSON.stringify(tableState);
  const dialog = getElement("explanation");
  if (row) renderExplanation(entries[Number(row)]);
  if (row && !dialog.open) dialog.showModal();
  if (!row) dialog.close();
}

function renderSummary() {
  const counts = run.statuses
    .filter(({ key }) => totalStatusCounts.has(key))
    .map(({ key, text }) => `${formatCount(totalStatusCounts.get(key))} ${text}`);
  getElement("summary").textContent = `${formatCount(entries.length)} rows: ${counts.join(", ")}.`;
}

function renderColorScale() {
  const limit = run.colorLimit;
  const gradient = `linear-gradient(90deg,${computeColor(-limit)},#fff,${computeColor(limit)})`;
  getElement("scale").append(
    `One scale for all evidence, in ${run.unit}: −${limit}`,
    createElement("i", { style: `background:${gradient}` }),
    `+${limit}`,
  );
}

renderSummary();
if (run.unit) renderColorScale();
getElement("classes").ontoggle = renderClasses;
getElement("filters").oninput = ({ target }) => (
  updateState({ [target.id]: target.value, page: 0 }, { replace: target.id === "search" })
);
getElement("filters").onsubmit = (event) => event.preventDefault();
getElement("close").onclick = () => getElement("explanation").close();
getElement("explanation").onclose = ({ target }) => {
  if (!target.open && readState().row) updateState({ row: "" }, { replace: true });
};
window.onpopstate = render;
render();
