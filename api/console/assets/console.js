// Shared by all pages: form submission with inline validation errors, time formatting, dialogs and the theme.
"use strict";

const queryAll = (selector, root = document) => [...root.querySelectorAll(selector)];
const addDelegatedListener = (type, selector, handle) =>
  document.addEventListener(type, (event) => {
    const element = event.target.closest?.(selector);
    if (element) handle(element, event);
  });

const companyId = document.documentElement.dataset.company;

// addCompany adds this page's company to a URL that has no company parameter.
// Without that parameter the server uses a cookie, which all tabs share.
function addCompany(href) {
  const url = new URL(href, location);
  if (companyId && !url.searchParams.has("company")) url.searchParams.set("company", companyId);
  return url;
}

// addCompanyToLinks applies addCompany to the links and GET forms under root.
function addCompanyToLinks(root) {
  if (!companyId) return;
  for (const link of queryAll('a[href^="/"]:not([href^="/temporal/"], [href="/openapi.json"])', root)) link.href = addCompany(link.getAttribute("href"));
  for (const form of queryAll("form", root).filter((form) => form.method === "get")) {
    form.append(Object.assign(document.createElement("input"), { type: "hidden", name: "company", value: companyId }));
  }
}

// sendRequest fetches a URL for this page's company. The Toolgate-Script header requests an HTML fragment and JSON errors.
// On a loopback host, a sign-in returns a session key, without which the cookie cannot change data.
async function sendRequest(url, options) {
  const response = await fetch(addCompany(url), { ...options, headers: { "Toolgate-Script": "1", "Toolgate-Session-Key": localStorage.sessionKey ?? "" } });
  if (response.headers.has("Toolgate-Session-Key")) localStorage.sessionKey = response.headers.get("Toolgate-Session-Key");
  return response;
}

if (location.hash.startsWith("#session-key=")) {
  localStorage.sessionKey = location.hash.split("=")[1];
  history.replaceState(history.state, "", location.pathname + location.search);
}

function parseFragment(html) {
  const template = document.createElement("template");
  template.innerHTML = html;
  formatTimes(template.content);
  addCompanyToLinks(template.content);
  return template.content.firstElementChild;
}

let noticeTimer;
function showNotice(text) {
  const notice = document.getElementById("notice");
  Object.assign(notice, { textContent: text, hidden: false });
  clearTimeout(noticeTimer);
  noticeTimer = setTimeout(() => (notice.hidden = true), 4000 + 40 * text.length);
}

function showConfirmDialog(message, label) {
  const dialog = document.getElementById("confirm");
  dialog.querySelector("p").textContent = message;
  dialog.querySelector(".danger").textContent = label;
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => dialog.addEventListener("close", () => resolve(dialog.returnValue === "yes"), { once: true }));
}

// findControl returns the enabled, non-hidden control whose name is the longest prefix of path.
function findControl(form, path) {
  const controls = queryAll("[name]:not([type=hidden]):enabled", form);
  for (let length = path.length; length > 0; length--) {
    const expectedName = path.slice(0, length).join(".");
    const control = controls.find((c) => (c.dataset.for ?? c.name.replace(/:\w+$/, "").replace(/\[(.+)\]/, ".$1")) === expectedName);
    if (control) return { control, exact: length === path.length };
  }
  return {};
}

const findLabel = (control) => control?.closest("label:not(.check), fieldset");
const getLabelText = (label) => (label.querySelector("legend") ?? label).firstChild.textContent.trim();

// replaceFieldNames replaces each dotted API name in message, such as config.limit, with the label of its control.
function replaceFieldNames(form, message) {
  return message.replace(/\b(?:config|conditions|selectors)(?:\.\w+)+/g, (name) => {
    const { control, exact } = findControl(form, name.split("."));
    return exact && findLabel(control) ? `“${getLabelText(findLabel(control))}”` : name;
  });
}

function showFieldError(form, { path = [], message }, index) {
  const { control, exact } = findControl(form, path);
  const errorElement = Object.assign(document.createElement("p"), { className: "error", id: `error-${Date.now()}-${index}`, role: "alert" });
  const label = findLabel(control);
  errorElement.textContent = replaceFieldNames(form, exact && label ? message.replace(path.join("."), getLabelText(label)) : message);
  if (!label) {
    const footer = form.querySelector(":scope > footer");
    if (footer) footer.before(errorElement);
    else if (form.closest(".card") || form.querySelector("label")) form.append(errorElement);
    else showNotice(message);
    return;
  }
  control.setAttribute("aria-invalid", "true");
  control.setAttribute("aria-describedby", errorElement.id);
  control.closest("details")?.setAttribute("open", "");
  label.append(errorElement);
}

// listIssues returns the messages of apiError, each with the path of the control that it refers to, if any.
function listIssues(form, apiError) {
  switch (apiError.code) {
    case "validation_error":
      return apiError.details;
    case "invalid_parameters": { // its paths are relative to a tool's arguments
      const path = form.querySelector("[name$='arguments:json']")?.name.replace(":json", "").split(".");
      return apiError.details?.map(({ message }) => ({ path: path && [...path, ""], message: `Invalid arguments: ${message}` })) ?? [{ message: apiError.error }];
    }
    case "credential_required":
      return [{ path: ["credentialValues", "credentials", "authorization"], message: apiError.error.replace("pass its credential in credentialValues", "enter its token") }];
    default:
      return [{ message: apiError.error }];
  }
}

async function showErrorResponse(form, response) {
  const apiError = await response.json().catch(() => ({ error: `The server returned HTTP ${response.status}.` }));
  if (response.status === 401 && companyId) return location.reload();
  listIssues(form, apiError).forEach((issue, index) => showFieldError(form, issue, index));
  form.querySelector("[aria-invalid]")?.focus();
}

// handleResponse follows a redirect, or inserts the returned fragment: into the form's data-target, or in place of its data-replace ancestor or of the form.
async function handleResponse(form, response, submitter) {
  if (response.status === 204) {
    const url = response.headers.get("Location");
    if (submitter?.id) sessionStorage.focus = submitter.id;
    if (!url) return location.reload();
    return location.assign(url.startsWith("/") ? addCompany(url) : url);
  }
  const newElement = parseFragment(await response.text());
  if (form.dataset.target) {
    document.getElementById(form.dataset.target).replaceChildren(newElement);
    return newElement.focus(); // if it has a tabindex
  }
  const oldElement = document.getElementById(newElement.id) ?? form.closest("[data-replace]") ?? form;
  const focused = oldElement.contains(document.activeElement) || document.activeElement === document.body;
  oldElement.replaceWith(newElement);
  newElement.dispatchEvent(new CustomEvent("replaced", { bubbles: true, detail: { oldElement, submittedForm: form } }));
  if (focused) (newElement.matches("[tabindex]") ? newElement : newElement.querySelector("button"))?.focus({ preventScroll: true });
  if (newElement.matches("[data-reload]")) newElement.closest("dialog")?.addEventListener("close", () => location.reload());
}

// listChangedNames returns the names of the controls whose values differ from those that the server rendered.
function listChangedNames(form) {
  const initialForm = form.cloneNode(true);
  initialForm.reset();
  const [initial, current] = [new FormData(initialForm), new FormData(form)];
  const names = new Set([...initial.keys(), ...current.keys()]);
  return [...names].filter((name) => JSON.stringify(initial.getAll(name)) !== JSON.stringify(current.getAll(name)));
}

// encodeForm returns a form's request body. A form with data-patch sends only its changed controls,
// so that it does not overwrite fields that were changed elsewhere after the page was rendered.
function encodeForm(form, submitter) {
  const data = new FormData(form, submitter);
  // The server reads a date without a time as 00:00 UTC. Date reads a time without an offset in the browser's time zone.
  for (const { name, value } of queryAll("[data-end-of-day]", form)) if (value) data.set(name, new Date(`${value}T23:59:59`).toISOString());
  const entries = [...data];
  if (!form.matches("[data-patch]")) return new URLSearchParams(entries);
  const changedNames = listChangedNames(form);
  // A patch replaces a JSON field whole, so a change to config.sessionScope needs config:json too.
  const isChanged = (name) => changedNames.some((changed) => changed === name || `${changed.split(".")[0]}:json` === name);
  return new URLSearchParams(entries.filter(([name]) => isChanged(name)));
}

// The required attribute accepts whitespace, which the server trims and then treats as an omitted field.
addDelegatedListener("input", "[required]:not(select, [type=password], [name$=':secret'])", (control) =>
  control.setCustomValidity(/^\s+$/.test(control.value) ? "Enter a value that is not only whitespace." : ""),
);

addDelegatedListener("submit", "form[method=post]", async (form, event) => {
  event.preventDefault();
  const { submitter } = event;
  if (form.ariaBusy === "true" || (form.dataset.confirm && !(await showConfirmDialog(form.dataset.confirm, submitter.ariaLabel ?? submitter.textContent)))) return;
  queryAll(".error", form).forEach((errorElement) => errorElement.remove());
  queryAll("[aria-invalid]", form).forEach((control) => ["aria-invalid", "aria-describedby"].forEach((name) => control.removeAttribute(name)));
  const body = encodeForm(form, submitter);
  if (form.matches("[data-patch]") && body.size === 0) {
    form.closest("dialog")?.close();
    return showNotice("No changes to save");
  }
  form.ariaBusy = "true";
  try {
    const response = await sendRequest(form.getAttribute("action"), { method: "POST", body });
    await (response.ok ? handleResponse(form, response, submitter) : showErrorResponse(form, response));
    if (response.status === 204) return; // navigation has started; the form stays busy to prevent a duplicate submission
  } catch {
    showFieldError(form, { message: "Toolgate did not respond. Reload the page to see whether the change was saved." }, 0);
  }
  form.ariaBusy = "false";
});
addEventListener("pageshow", () => queryAll("form[aria-busy]").forEach((form) => (form.ariaBusy = "false")));

// An element with data-when="name=a b" is displayed and submitted only while the control called name has the value a or b.
function updateConditionalFields(form) {
  for (const element of queryAll("[data-when]", form)) {
    const [name, values] = element.dataset.when.split("=");
    element.hidden = !values.split(" ").includes(form.elements[name].value);
  }
  for (const control of queryAll("[data-when] [name]", form)) control.disabled = control.closest("[hidden]") !== null;
}
addDelegatedListener("change", "form", updateConditionalFields);

addDelegatedListener("input", "form[data-clear-target-on-input]", (form) => document.getElementById(form.dataset.target).replaceChildren());

// FileReader, unlike File.text, detects the encoding from a byte order mark.
addDelegatedListener("change", "[data-load-into]", ({ files: [file], form, dataset }) => {
  const reader = Object.assign(new FileReader(), { onload: () => (form.elements[dataset.loadInto].value = reader.result) });
  if (file) reader.readAsText(file);
});

addDelegatedListener("click", "[data-add-row]", (button) => {
  button.before(button.parentElement.querySelector("template").content.cloneNode(true));
  button.previousElementSibling.querySelector("input").focus();
});
addDelegatedListener("click", "[data-remove-row]", (button) => {
  button.closest("fieldset").querySelector("[data-add-row]").focus();
  button.parentElement.remove();
});

function closeContainer(container) {
  if (container.close) return container.close();
  container.open = false;
  container.querySelector("summary").focus();
}
addDelegatedListener("click", "[data-close]", (button) => closeContainer(button.closest("dialog, details")));
addDelegatedListener("keydown", ".menu[open], .decline[open], .edit[open]", (container, event) => event.key === "Escape" && closeContainer(container));
addDelegatedListener("click", "html", (_, event) => queryAll(".menu[open]").forEach((menu) => (menu.open = menu.contains(event.target))));

addDelegatedListener("click", "[data-copy]", async (button) => {
  const text = button.previousElementSibling;
  getSelection().selectAllChildren(text);
  if (!navigator.clipboard) return; // the Clipboard API requires a secure context; the text remains selected
  await navigator.clipboard.writeText(text.textContent);
  button.textContent = "Copied";
  setTimeout(() => (button.textContent = "Copy"), 1500);
});

addDelegatedListener("change", "[data-theme-choice]", ({ value }) => {
  document.documentElement.dataset.theme = value;
  document.cookie = `toolgate_theme=${value}; path=/; max-age=31536000; samesite=lax`;
});

function formatDuration(seconds) {
  const [size, unit] = seconds < 60 ? [1, "s"] : seconds < 3600 ? [60, "min"] : seconds < 172800 ? [3600, "h"] : [86400, "days"];
  return `${Math.round(seconds / size)} ${unit}`;
}

const timestampOptions = { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23" };
const [thisYearFormat, otherYearFormat] = [undefined, "numeric"].map((year) => new Intl.DateTimeFormat(undefined, { ...timestampOptions, year }));
const formatTimestamp = (date) => (date.getFullYear() === new Date().getFullYear() ? thisYearFormat : otherYearFormat).format(date);

function formatTimes(root, selector = "time") {
  for (const time of queryAll(selector, root)) {
    const date = new Date(time.dateTime);
    const age = (Date.now() - date) / 1000;
    const text = "absolute" in time.dataset ? formatTimestamp(date) : age < -1 ? `in ${formatDuration(-age)}` : age < 60 ? "just now" : `${formatDuration(age)} ago`;
    if (time.textContent !== text) time.textContent = text;
    time.title ||= date.toString();
  }
}

formatTimes(document);
queryAll(".filters [name=timeZone]").forEach((control) => (control.value = thisYearFormat.resolvedOptions().timeZone)); // of the date filters
addCompanyToLinks(document);
if (companyId) history.replaceState(history.state, "", addCompany(location.href));
setInterval(() => formatTimes(document, "time[data-relative]"), 1000);
queryAll("form").forEach(updateConditionalFields);
showNotice(document.getElementById("notice").textContent);
document.getElementById(sessionStorage.focus)?.focus();
sessionStorage.removeItem("focus");
