// The policy form: the preview of recent calls, and the controls that write a schedule into the expression.
"use strict";

const previewDelayMs = 300;
let previewTimer, previewController;

// updatePreview shows the warnings of the form's unsaved policy, and the recent calls that it selects.
async function updatePreview(form) {
  previewController?.abort();
  previewController = new AbortController();
  const target = document.getElementById(form.dataset.preview);
  try {
    const response = await sendRequest("/policies/preview", { method: "POST", body: encodeForm(form), signal: previewController.signal });
    if (response.ok) return target.replaceChildren(parseFragment(await response.text()));
    const messages = listIssues(form, await response.json()).map(({ message }) => replaceFieldNames(form, message));
    target.replaceChildren(Object.assign(document.createElement("p"), { className: "muted", textContent: `No preview: ${messages.join("; ")}` }));
  } catch (error) {
    if (error.name !== "AbortError") target.textContent = "No preview: Toolgate did not respond.";
  }
}

function schedulePreview(form) {
  clearTimeout(previewTimer);
  previewTimer = setTimeout(() => updatePreview(form), previewDelayMs);
}

// buildScheduleExpression returns the CEL condition that the controls of the schedule element describe.
function buildScheduleExpression(schedule) {
  const getValue = (key) => schedule.querySelector(`[data-schedule=${key}]`).value;
  const zone = JSON.stringify(getValue("zone"));
  const days = queryAll("[data-schedule=day]:checked", schedule).map(({ value }) => value);
  const [start, end] = [Number(getValue("start")), Number(getValue("end"))];
  const hours = [`now.getHours(${zone}) >= ${start}`, `now.getHours(${zone}) < ${end}`];
  const during = `now.getDayOfWeek(${zone}) in [${days.join(", ")}] && ${start < end ? hours.join(" && ") : `(${hours.join(" || ")})`}`;
  return getValue("mode") === "outside" ? `!(${during})` : during;
}

// writeSchedule adds the schedule's condition to the expression, or replaces the condition that it added before.
function writeSchedule({ form }) {
  const schedule = form.querySelector("[data-add-schedule]").closest("details");
  const control = form.elements["conditions.expression"];
  const [current, previous, added] = [control.value.trim(), schedule.dataset.written, buildScheduleExpression(schedule)];
  if (previous && current.includes(previous)) control.value = current.replace(previous, added);
  else control.value = current ? `(${current}) &&\n${added}` : added;
  schedule.dataset.written = added;
  schedulePreview(form);
}
addDelegatedListener("click", "[data-add-schedule]", writeSchedule);
addDelegatedListener("change", "[data-schedule]", writeSchedule); // so that saving cannot silently omit an edited schedule

for (const select of queryAll("[data-schedule=zone]")) {
  const localZone = Intl.DateTimeFormat().resolvedOptions().timeZone;
  for (const zone of new Set(["UTC", ...Intl.supportedValuesOf("timeZone")])) select.add(new Option(zone, zone, false, zone === localZone));
}

for (const form of queryAll("form[data-preview]")) {
  for (const type of ["input", "change"]) form.addEventListener(type, () => schedulePreview(form));
  form.addEventListener("click", ({ target }) => target.closest("[data-remove-row]") && schedulePreview(form));
  updatePreview(form);
}
