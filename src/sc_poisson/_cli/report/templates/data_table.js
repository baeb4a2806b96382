"use strict";

const ROWS_PER_PAGE = 20;
const collator = new Intl.Collator("en", { numeric: true });

// A column's values are numbers or indices into its labels. Missing values are NaN.
function decodeColumn({ kind, labels, csv }) {
  return { kind, labels, values: Float64Array.from(csv.split(","), parseFloat) };
}

function formatCell({ kind, labels, values }, row) {
  const value = values[row];
  if (Number.isNaN(value)) return "";
  if (labels) return labels[value];
  if (kind === "fraction") return `${Number((100 * value).toPrecision(3))}%`;
  if (value !== 0 && Math.abs(value) < 0.001) return value.toExponential(1);
  return value.toLocaleString("en", { maximumSignificantDigits: 3 });
}

// Missing values come last in both directions. Categories sort by code, not by label.
function sortRows(rows, { kind, labels, values }, direction) {
  const compareValues = kind === "name" ? (a, b) => collator.compare(labels[a], labels[b]) : (a, b) => a - b;
  const nonMissingRows = rows.filter((row) => !Number.isNaN(values[row]));
  nonMissingRows.sort((a, b) => direction * compareValues(values[a], values[b]));
  return nonMissingRows.concat(rows.filter((row) => Number.isNaN(values[row])));
}

// Return the rows in which a name column contains a term of the query, with exact matches first.
function searchRows(rows, nameColumns, query) {
  const terms = query.toLowerCase().split(/[\s,;]+/).filter(Boolean);
  if (!terms.length) return rows;
  const filterRows = (predicate) => {
    const isMatch = nameColumns.map(({ labels }) => labels.map((label) => predicate(label.toLowerCase())));
    return rows.filter((row) => nameColumns.some(({ values }, index) => isMatch[index][values[row]]));
  };
  const exactMatches = filterRows((label) => terms.includes(label));
  const partialMatches = filterRows((label) => terms.some((term) => label.includes(term)));
  return [...new Set(exactMatches.concat(partialMatches))];
}

function initializeTable(container) {
  const findElement = (selector) => container.querySelector(selector);
  const columns = JSON.parse(findElement("script").textContent).map(decodeColumn);
  const nameColumns = columns.filter(({ kind }) => kind === "name");
  const categoryColumns = columns.filter(({ kind }) => kind === "category");
  const menus = [...container.querySelectorAll("select")];
  const headers = [...container.querySelectorAll("th")];
  const allRows = Array.from(columns[0].values.keys());
  let applySort = (rows) => rows;
  let matchingRows = allRows;
  let pageStart = 0;

  function renderPage(start) {
    pageStart = start;
    const pageRows = matchingRows.slice(start, start + ROWS_PER_PAGE);
    const body = findElement("tbody");
    body.replaceChildren();
    for (const row of pageRows) {
      const rowElement = body.insertRow();
      for (const column of columns) {
        Object.assign(rowElement.insertCell(), { className: column.kind, textContent: formatCell(column, row) });
      }
    }
    const [first, last, total] = [start + 1, start + pageRows.length, matchingRows.length].map((count) =>
      count.toLocaleString("en"),
    );
    findElement("output").textContent = matchingRows.length ? `Rows ${first} to ${last} of ${total}` : "No row matches.";
    findElement(".previous").disabled = start === 0;
    findElement(".next").disabled = start + ROWS_PER_PAGE >= matchingRows.length;
  }

  function updateRows() {
    let rows = searchRows(allRows, nameColumns, findElement("input").value);
    menus.forEach(({ value }, index) => {
      if (value !== "") rows = rows.filter((row) => categoryColumns[index].values[row] === Number(value));
    });
    matchingRows = applySort(rows);
    renderPage(0);
  }

  function toggleSort(header, column) {
    const previousOrder = header.getAttribute("aria-sort");
    const isAscendingByDefault = column.kind !== "number" && column.kind !== "fraction";
    const isAscending = previousOrder ? previousOrder === "descending" : isAscendingByDefault;
    headers.forEach((element) => element.removeAttribute("aria-sort"));
    header.setAttribute("aria-sort", isAscending ? "ascending" : "descending");
    applySort = (rows) => sortRows(rows, column, isAscending ? 1 : -1);
    updateRows();
  }

  menus.forEach((menu, index) => {
    categoryColumns[index].labels.forEach((label, code) => menu.add(new Option(label, code)));
    menu.addEventListener("change", updateRows);
  });
  headers.forEach((header, index) => header.addEventListener("click", () => toggleSort(header, columns[index])));
  findElement("input").addEventListener("input", updateRows);
  findElement(".previous").addEventListener("click", () => renderPage(pageStart - ROWS_PER_PAGE));
  findElement(".next").addEventListener("click", () => renderPage(pageStart + ROWS_PER_PAGE));
  updateRows();
}

document.querySelectorAll(".data-table").forEach(initializeTable);
