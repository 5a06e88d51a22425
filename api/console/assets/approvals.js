// Updates the request cards and the pending count by long polling, and handles the cards' keyboard shortcuts.
"use strict";

const cards = document.getElementById("cards");
const maxCards = 60; // equals maxPolledRequests in approvals.go
const pageQuery = cards ? Object.fromEntries(new URLSearchParams(location.search)) : {}; // the filters
const newRequestsButton = document.getElementById("new-requests");
const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

// disableClicksBriefly ignores clicks for 500 ms after a layout shift, because they may have been meant for another card.
let clickTimer;
function disableClicksBriefly() {
  cards.classList.add("clicks-disabled");
  clearTimeout(clickTimer);
  clickTimer = setTimeout(() => cards.classList.remove("clicks-disabled"), 500);
}

// preserveInput moves the edit and decline forms that contain unsubmitted input from a replaced card to its replacement.
// A moved form keeps its argumentsHash, so the server rejects it if the arguments have changed since.
function preserveInput(newElement, { oldElement, submittedForm }) {
  for (const details of queryAll(".edit, .decline", oldElement)) {
    const form = details.querySelector("form");
    const replacement = newElement.querySelector(`.${details.className}`);
    if (!replacement || form === submittedForm) continue;
    if (listChangedNames(form).length > 0) replacement.replaceWith(details);
    else replacement.open = details.open;
  }
}

// A card that this user decides does not shrink, so that the next card's buttons do not move under the pointer.
addDelegatedListener("submit", ".card:not(:last-child)", (card) => (card.style.minHeight = `${card.offsetHeight}px`));

addDelegatedListener("replaced", ".card", (newElement, event) => {
  preserveInput(newElement, event.detail);
  newElement.style.minHeight = event.detail.oldElement.style.minHeight;
  disableClicksBriefly();
});

// updatePendingCard shows another user's vote or edit. It does not restore the focus, so that a shortcut cannot approve unread arguments.
// While a form of the card is open, the replacement is stored in deferredUpdate until the form closes.
function updatePendingCard(oldElement, newElement) {
  if (oldElement.dataset.revision === newElement.dataset.revision || oldElement.dataset.updated > newElement.dataset.updated) return;
  oldElement.deferredUpdate = newElement;
  if (oldElement.querySelector("details[open]")) return;
  oldElement.replaceWith(newElement);
  disableClicksBriefly();
}

function handleToggle({ target }) {
  const card = target.closest(".card");
  if (target.matches(".decline[open], .edit[open]")) target.querySelector("label > [name]").focus();
  else if (card?.deferredUpdate) updatePendingCard(card, card.deferredUpdate);
}
document.addEventListener("toggle", handleToggle, true);

function updateCard(oldElement, newElement) {
  if (oldElement.dataset.status === "pending" && newElement.dataset.status === "pending") return updatePendingCard(oldElement, newElement);
  const isSameState = oldElement.dataset.status === newElement.dataset.status && "open" in oldElement.dataset === "open" in newElement.dataset;
  if (isSameState || !("open" in oldElement.dataset) || newElement.dataset.status === "pending") return; // a stale response must not revert a decided card
  const focused = oldElement.contains(document.activeElement);
  if (oldElement.style.minHeight) newElement.style.minHeight = oldElement.style.minHeight;
  else if (oldElement.nextElementSibling) newElement.style.height = `${oldElement.getBoundingClientRect().height}px`; // another user decided it
  oldElement.replaceWith(newElement);
  if (focused) newElement.focus({ preventScroll: true });
}

function insertCard(newElement) {
  newElement.classList.add("inserted");
  cards.insertBefore(newElement, [...cards.children].find((card) => card.id < newElement.id) ?? null); // IDs sort by creation time
}

// deferredCards are the pending requests whose insertion would move other cards. The "N new" button inserts them.
let deferredCards = [];

function setDeferredCards(newElements, hasMore) {
  deferredCards = newElements;
  if (!newRequestsButton) return;
  newRequestsButton.hidden = newElements.length === 0;
  newRequestsButton.textContent = `${newElements.length}${hasMore ? "+" : ""} new`;
}

// showDeferredCards removes the resolved cards, and then the oldest ones over maxCards, but never a card that has the focus, is selected or has an open form.
function showDeferredCards() {
  if (deferredCards.length === 0) return;
  deferredCards.forEach(insertCard);
  const removable = [...cards.children].filter((card) => !card.contains(document.activeElement) && !card.querySelector(".edit[open], .decline[open], .bulk-item:checked"));
  removable.filter((card) => !("open" in card.dataset)).forEach((card) => card.remove());
  removable.filter((card) => card.isConnected).reverse().slice(0, Math.max(cards.children.length - maxCards, 0)).forEach((card) => card.remove());
  deferredCards[0].scrollIntoView({ block: "nearest" });
  setDeferredCards([]);
  disableClicksBriefly();
  cards.dispatchEvent(new Event("change", { bubbles: true }));
}
newRequestsButton?.addEventListener("click", showDeferredCards);

// updatePager points the first page's "Next page" link at the current cursor, or hides it if there is no next page.
function updatePager(nextCursor) {
  const pager = document.getElementById("queue-pager");
  if (!pager) return;
  pager.hidden = !nextCursor;
  pager.querySelector("a").href = `/?${new URLSearchParams({ ...pageQuery, cursor: nextCursor, company: companyId })}`;
}

// applyUpdates appends cards only after the last one, and scrolls to compensate if an edit has changed the height of a card above the pointer.
function applyUpdates(updates) {
  if (!cards) return;
  const getTop = (element) => element.getBoundingClientRect().top;
  const positions = new Map(queryAll(".approve, .card:hover").map((element) => [element, getTop(element)]));
  const hoveredCard = cards.querySelector(".card:hover");
  const [newElements, deferred] = [[...updates.children], []];
  for (const newElement of newElements) {
    const oldElement = document.getElementById(newElement.id);
    const isAppendable = cards.children.length < maxCards && !(cards.lastElementChild?.id < newElement.id);
    if (oldElement) updateCard(oldElement, newElement);
    else if (newElement.dataset.status !== "pending") continue;
    else if (isAppendable) insertCard(newElement);
    else deferred.push(newElement);
  }
  setDeferredCards(deferred, updates.dataset.nextCursor && deferred.at(-1)?.id === updates.dataset.nextCursor);
  updatePager(updates.dataset.nextCursor);
  if (hoveredCard?.isConnected) scrollBy(0, getTop(hoveredCard) - positions.get(hoveredCard));
  if ([...positions].some(([element, top]) => element.isConnected && getTop(element) !== top)) disableClicksBriefly();
  cards.dispatchEvent(new Event("change", { bubbles: true })); // a replaced card is no longer selected
}

function showCount(count) {
  const badges = queryAll("[data-pending]");
  if (Number(count) > Number(badges[0].textContent)) document.getElementById("announcement").textContent = `${count} waiting for approval`;
  badges.forEach((badge) => Object.assign(badge, { textContent: count, hidden: count === "0" }));
  document.title = document.title.replace(/^(\(\S+\) )?/, count === "0" ? "" : `(${count}) `);
}

// pollUpdates long-polls only while the page is visible, because browsers limit the connections per origin.
async function pollUpdates(stateHash, queue) {
  const abortOnHide = new AbortController();
  document.onvisibilitychange = () => abortOnHide.abort();
  const query = new URLSearchParams({ ...pageQuery, mark: document.hidden ? "" : stateHash, queue, shown: queryAll(".card[data-open]").map((card) => card.id) });
  try {
    const response = await sendRequest(`/news?${query}`, { signal: abortOnHide.signal });
    if (response.status === 401 && !document.querySelector("[aria-busy=true]")) location.reload(); // unless a form is signing out
    return { ok: response.ok, updates: response.ok && parseFragment(await response.text()) };
  } catch {
    return { ok: abortOnHide.signal.aborted };
  }
}

// runPollLoop polls until the page is closed. A hidden tab polls only if it shows the queue, to update the count in its title.
async function runPollLoop() {
  const queue = cards?.matches("[data-queue]") ? "1" : "";
  for (let stateHash = ""; ; await sleep(pageQuery.search ? 2000 : 200)) {
    if (document.hidden && !queue) continue;
    const { ok, updates } = await pollUpdates(stateHash, queue);
    document.getElementById("offline")?.toggleAttribute("hidden", ok);
    if (updates) {
      stateHash = updates.dataset.stateHash;
      applyUpdates(updates);
      showCount(updates.dataset.count);
    }
    if (!ok) await sleep(2000);
    else if (document.hidden) await Promise.race([sleep(10000), new Promise((resolve) => (document.onvisibilitychange = resolve))]);
  }
}

// A shortcut applies only to the focused card, and an inserted card never receives the focus.
addDelegatedListener("keydown", "body", (_, event) => {
  const list = cards ?? document.querySelector(".request-rows");
  if (!list || event.ctrlKey || event.metaKey || event.altKey || event.shiftKey || event.target.matches("input:not(.bulk-item, #select-all), textarea, select, dialog *")) return;
  const current = document.activeElement.closest(".card, .request-rows > li");
  const key = event.key.toLowerCase();
  if (key === "j" || key === "k") {
    const next = current ? current[key === "j" ? "nextElementSibling" : "previousElementSibling"] : list.firstElementChild;
    next?.focus({ focusVisible: true });
  } else if (key === "n") {
    showDeferredCards();
  } else if (["a", "d", "o", "x"].includes(key) && !event.repeat && !current?.querySelector(".decline[open], .edit[open]")) {
    event.preventDefault();
    current?.querySelector(`[data-key=${key}]`)?.click();
  }
});

if (companyId) runPollLoop();
