// Selects action requests in the inbox, and confirms one decision for all of them. Each checkbox's value has its request's arguments hash.
"use strict";

const bulkBar = document.getElementById("bulk-bar");
const listSelected = () => queryAll(".bulk-item:checked");

function updateSelection() {
  const [selectedCount, itemCount] = [listSelected().length, queryAll(".bulk-item").length];
  Object.assign(document.getElementById("select-all"), {
    checked: selectedCount > 0 && selectedCount === itemCount,
    indeterminate: selectedCount > 0 && selectedCount < itemCount,
    disabled: itemCount === 0,
  });
  bulkBar.hidden = selectedCount === 0;
  bulkBar.querySelector("strong").textContent = `${selectedCount} selected`;
}

// openBulkDialog summarizes the selection by tool. The server does not approve a request that has warnings.
function openBulkDialog(decision) {
  const form = document.getElementById("bulk-form");
  const selected = listSelected();
  if (selected.length === 0) return;
  const included = selected.filter((item) => decision === "decline" || !("warned" in item.dataset));
  const skippedCount = selected.length - included.length;
  const title = `${decision === "approve" ? "Approve" : "Decline"} ${included.length} ${included.length === 1 ? "call" : "calls"}`;
  const toolRows = [...Map.groupBy(included, (item) => item.dataset.tool)].map(([tool, items]) =>
    Object.assign(document.createElement("li"), { textContent: `${items.length} × ${tool}` }),
  );
  form.elements.decision.value = decision;
  form.querySelector("h2").textContent = `${title}?`;
  form.querySelector("ul").replaceChildren(...toolRows);
  Object.assign(form.querySelector(".callout"), {
    hidden: skippedCount === 0,
    textContent: `Not included: ${skippedCount} with warnings. Such a request stays pending until you approve it by itself.`,
  });
  Object.assign(form.querySelector("footer > :last-child"), { textContent: title, disabled: included.length === 0, className: decision === "approve" ? "primary" : "danger solid" });
  updateConditionalFields(form);
  form.closest("dialog").showModal();
}

if (bulkBar) {
  let previousItem;
  addDelegatedListener("click", ".bulk-item", (item, { shiftKey }) => { // Shift extends the selection from the previous click
    const items = queryAll(".bulk-item");
    const indexes = [items.indexOf(previousItem), items.indexOf(item)];
    if (shiftKey && indexes[0] >= 0) items.slice(Math.min(...indexes), Math.max(...indexes) + 1).forEach((other) => (other.checked = item.checked));
    previousItem = item;
  });
  addDelegatedListener("click", "#select-all", ({ checked }) => queryAll(".bulk-item").forEach((item) => (item.checked = checked)));
  addDelegatedListener("click", "#bulk-bar button", ({ value }) => openBulkDialog(value));
  for (const type of ["change", "replaced"]) document.addEventListener(type, updateSelection);
  updateSelection();
}

addDelegatedListener("keydown", "body:has(.inbox)", (_, event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input:not([type=checkbox]), textarea, select, dialog *")) return;
  const decision = event.shiftKey && bulkBar && { a: "approve", d: "decline" }[event.key.toLowerCase()];
  if (!decision && event.key !== "/") return;
  event.preventDefault();
  if (decision) openBulkDialog(decision);
  else document.querySelector(".inbox [type=search]").focus();
});
