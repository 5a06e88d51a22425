package e2e

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/chromedp/cdproto/cdp"
	"github.com/chromedp/cdproto/dom"
	"github.com/chromedp/cdproto/log"
	"github.com/chromedp/cdproto/runtime"
	"github.com/chromedp/chromedp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// browser is headless Chromium with one tab. An uncaught script exception or a Content-Security-Policy violation fails the test.
type browser struct {
	t       *testing.T
	ctx     context.Context
	baseURL string
}

func findChromium(t *testing.T) string {
	t.Helper()
	for _, name := range []string{"../.cache/chromium/chromium", "chromium"} {
		if path, err := exec.LookPath(name); err == nil {
			return path
		}
	}
	require.FailNow(t, "Chromium was not found; run 'make chromium'")
	return ""
}

func newBrowser(t *testing.T, baseURL string) *browser {
	t.Helper()
	options := append(slices.Clone(chromedp.DefaultExecAllocatorOptions[:]),
		chromedp.ExecPath(findChromium(t)), chromedp.DisableGPU, chromedp.WindowSize(1280, 900), chromedp.WSURLReadTimeout(testTimeout),
		chromedp.Flag("disable-quic", true), chromedp.Flag("disable-component-update", true), chromedp.Flag("no-sandbox", os.Geteuid() == 0))
	allocator, stopAllocator := chromedp.NewExecAllocator(context.Background(), options...)
	var mu sync.Mutex
	var problems []string
	recordProblem := func(event any) {
		mu.Lock()
		defer mu.Unlock()
		switch e := event.(type) {
		case *runtime.EventExceptionThrown:
			problems = append(problems, (&chromedp.ExceptionError{ExceptionDetails: e.ExceptionDetails}).Error())
		case *log.EventEntryAdded:
			if e.Entry.Source == log.EntrySourceSecurity {
				problems = append(problems, e.Entry.Text)
			}
		}
	}
	ignoreUnknownEvents := chromedp.WithErrorf(func(string, ...any) {})
	ctx, stop := chromedp.NewContext(allocator, chromedp.WithListener(recordProblem), ignoreUnknownEvents)
	t.Cleanup(func() {
		stop()
		stopAllocator()
		mu.Lock()
		defer mu.Unlock()
		assert.Empty(t, problems)
	})
	require.NoError(t, chromedp.Do(ctx))
	return &browser{t, ctx, baseURL}
}

// runStep runs a subtest in the same browser, whose startup is expensive. A failure stops the parent test.
func (b *browser) runStep(name string, run func(*testing.T, *browser)) {
	if !b.t.Run(name, func(t *testing.T) { run(t, &browser{t, b.ctx, b.baseURL}) }) {
		b.t.FailNow()
	}
}

func (b *browser) runActions(actions ...chromedp.Action[chromedp.Void]) {
	b.t.Helper()
	ctx, cancel := context.WithTimeout(b.ctx, testTimeout)
	defer cancel()
	require.NoError(b.t, chromedp.Do(ctx, actions...))
}

func (b *browser) navigate(address string) {
	b.t.Helper()
	if strings.HasPrefix(address, "/") {
		address = b.baseURL + address
	}
	b.runActions(chromedp.Navigate(address))
}

// evaluate returns the value of expression as a string, or "" while the page is loading or submitting a form.
func (b *browser) evaluate(expression string) (value string) {
	ctx, cancel := context.WithTimeout(b.ctx, testTimeout)
	defer cancel()
	const isIdleScript = `document.readyState === "complete" && !document.querySelector("form[aria-busy=true]")`
	value, _ = chromedp.Run(ctx, chromedp.Evaluate[string](isIdleScript+` ? String((`+expression+`) ?? "") : ""`)) // fails during a navigation
	return value
}

// waitForValue waits until expression has a non-empty value, and returns it.
func (b *browser) waitForValue(expression string, args ...any) (value string) {
	b.t.Helper()
	defer func() {
		if value == "" {
			b.t.Log(b.evaluate("location.href + document.body.innerText"))
		}
	}()
	expression = fmt.Sprintf(expression, args...)
	waitUntil(b.t, expression, func() bool { value = b.evaluate(expression); return value != "" })
	return value
}

// findVisibleElementScript is a format string for a script that finds the first visible element with a given selector and text.
const findVisibleElementScript = `[...document.querySelectorAll(%q)].find(e => e.checkVisibility() && e.innerText.includes(%q))`

// waitForText waits until an element that matches selector contains text, and returns the element's full text.
func (b *browser) waitForText(selector, text string) string {
	b.t.Helper()
	return b.waitForValue(findVisibleElementScript+`?.innerText`, selector, text)
}

// clickElement clicks the matching element once no other element covers it. The hit test and the click run in one
// event loop task, because between two tasks a live update can move, replace or disable the element.
func (b *browser) clickElement(selector, text string) {
	b.t.Helper()
	b.waitForValue(`(e => {
		e?.scrollIntoView({block: "center"});
		const box = e?.getClientRects()[0];
		if (!box || !e.contains(document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2))) return null;
		e.focus();
		e.click();
		return true;
	})(`+findVisibleElementScript+`)`, selector, text)
}

func (b *browser) clickButton(label string) {
	b.t.Helper()
	b.clickElement("dialog[open] button, body:not(:has(dialog[open])) :is(button, .button)", label)
}

// fillField sets the form control with label to value. In a select element, value is the option's text.
func (b *browser) fillField(label, value string) {
	b.t.Helper()
	b.waitForValue(`(e => {
		if (!e) return null;
		e.value = e.options ? [...e.options].find(o => o.text === %[2]q).value : %[2]q;
		return ["input", "change"].map(type => e.dispatchEvent(new Event(type, {bubbles: true})));
	})([...(document.querySelector("dialog[open]") ?? document).querySelectorAll("input, select, textarea")].find(e =>
		e.checkVisibility() && (e.ariaLabel ?? e.labels?.[0]?.firstChild.textContent.trim()) === %[1]q))`, label, value)
}

// uploadFile selects path in the file input. It locates the input by script, because chromedp's cached DOM can be stale.
func (b *browser) uploadFile(path string) {
	b.t.Helper()
	b.runActions(chromedp.Func(func(ctx context.Context, tab *chromedp.Target) error {
		control, err := chromedp.Evaluate[*runtime.RemoteObject](`document.querySelector("[type=file]")`)(ctx, tab)
		if err == nil {
			_, err = cdp.Call(ctx, tab, dom.SetFileInputFiles, dom.SetFileInputFilesParams{Files: []string{path}, ObjectID: control.ObjectID})
		}
		return err
	}))
}

func (b *browser) sendKeys(keys string) {
	b.t.Helper()
	b.runActions(chromedp.KeyEvent(keys))
}

// waitForNotice waits until the notice that follows a form submission contains text.
func (b *browser) waitForNotice(text string) {
	b.t.Helper()
	b.waitForValue(`document.getElementById("notice").textContent.includes(%q) || null`, text)
}

// requireAccessible requires that each control has an accessible name, each ID is unique, and the page has no horizontal overflow.
func (b *browser) requireAccessible() {
	b.t.Helper()
	require.Equal(b.t, "[]", b.waitForValue(`JSON.stringify([
		...[...document.querySelectorAll("input:not([type=hidden]), select, textarea")].filter(e => !e.labels.length && !e.ariaLabel),
		...[...document.querySelectorAll("a, button")].filter(e => !e.textContent.trim() && !e.ariaLabel),
		...[...document.querySelectorAll("[id]")].filter(e => document.getElementById(e.id) !== e),
		...(document.documentElement.scrollWidth > document.documentElement.clientWidth ? [document.querySelector("h1")] : []),
	].map(e => e.outerHTML))`), b.evaluate("location.href"))
}
