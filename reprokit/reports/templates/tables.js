"use strict";
// Sorts and filters a table in which each entry is one tbody. Only the first entries are shown, which keeps it quick.
const PAGE = 200;
const collator = new Intl.Collator(undefined, { numeric: true });
document.documentElement.classList.add("scripted");

function enhance(section) {
  const table = section.querySelector("table");
  const search = section.querySelector("input[type=search]");
  const boxes = [...section.querySelectorAll("input[type=checkbox]")];
  const more = section.querySelector(".more");
  const headings = [...table.tHead.rows[0].cells];
  const entries = [...table.tBodies].map((body) => ({
    body,
    text: [...body.querySelectorAll("td")].map((cell) => cell.textContent).join(" ").toLowerCase(),
    statuses: body.dataset.status.split(" "),
  }));
  let limit = PAGE;

  function show(wanted) {
    const words = search.value.toLowerCase().split(/\s+/);
    const hidden = boxes.filter((box) => !box.checked).map((box) => box.value);
    const matches = entries.filter(
      ({ text, statuses }) => words.every((word) => text.includes(word)) && statuses.some((x) => !hidden.includes(x)),
    );
    const shown = new Set(matches.slice(0, limit).map((entry) => entry.body)).add(wanted);
    for (const { body } of entries) body.classList.toggle("shown", shown.has(body));
    section.querySelector("output").textContent = `${matches.length} of ${entries.length} rows`;
    more.hidden = matches.length <= limit;
    more.textContent = `Show all ${matches.length} rows`;
  }

  function sort(heading, column) {
    const order = heading.getAttribute("aria-sort");
    const descends = order ? order === "ascending" : "descends" in heading.dataset;
    for (const other of headings) other.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", descends ? "descending" : "ascending");
    for (const entry of entries) {
      const cell = entry.body.rows[0].cells[column];
      entry.key = cell.dataset.key === undefined ? cell.textContent : cell.dataset.key && Number(cell.dataset.key);
    }
    // Empty cells come last in both directions.
    entries.sort(({ key: a }, { key: b }) => {
      if (a === "" || b === "") return (a === "") - (b === "");
      return (descends ? -1 : 1) * (typeof a === "number" ? a - b : collator.compare(a, b));
    });
    table.append(...entries.map((entry) => entry.body));
    show();
  }

  function reveal(hash) {
    const body = document.getElementById(hash.slice(1));
    if (body?.parentElement !== table) return;
    show(body);
    table.querySelector(".chosen")?.classList.remove("chosen");
    body.classList.add("open", "chosen");
    body.scrollIntoView({ block: "center" });
  }

  headings.forEach((heading, column) => heading.addEventListener("click", () => sort(heading, column)));
  section.querySelector(".controls").addEventListener("input", () => {
    limit = PAGE;
    show();
  });
  more.addEventListener("click", () => {
    limit = Infinity;
    show();
  });
  document.addEventListener("click", (event) => {
    const link = event.target.closest("a[href^='#row-']");
    const row = event.target.closest("tbody.opens > tr:first-child");
    if (link) event.preventDefault();
    if (row && getSelection().isCollapsed) row.parentElement.classList.toggle("open");
    else if (link) reveal(link.getAttribute("href"));
  });
  show();
  reveal(location.hash);
}

addEventListener("DOMContentLoaded", () => document.querySelectorAll(".sortable").forEach(enhance));
