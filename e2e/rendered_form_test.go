package e2e

import (
	"net/url"
	"slices"
	"strings"

	"github.com/stretchr/testify/require"
	"golang.org/x/net/html"
)

// renderedForm is a console form with the values that its page was rendered with.
type renderedForm struct {
	client   client
	formNode *html.Node
	edits    url.Values
}

// openForm loads pagePath, and returns its form that posts to action.
func (c client) openForm(pagePath, action string) renderedForm {
	c.t.Helper()
	page, err := html.Parse(strings.NewReader(c.get(pagePath).requireOK().String()))
	require.NoError(c.t, err)
	for node := range page.Descendants() {
		if target, _ := findAttribute(node, "action"); node.Data == "form" && target == action {
			return renderedForm{c, node, url.Values{}}
		}
	}
	require.FailNow(c.t, "form not found", "%s has no form with the action %s", pagePath, action)
	return renderedForm{}
}

// setField replaces the values of the controls with this name.
func (f renderedForm) setField(name string, values ...string) renderedForm {
	f.edits[name] = values
	return f
}

// getValues returns the values that a browser would post, excluding controls under a false data-when condition.
func (f renderedForm) getValues() url.Values {
	values := url.Values{}
	for node := range f.formNode.Descendants() {
		name, hasName := findAttribute(node, "name")
		if value, isSent := getControlValue(node); hasName && isSent && !isInactive(node, values, f.edits) {
			values.Add(name, value)
		}
	}
	for name, edited := range f.edits {
		values[name] = edited
	}
	return values
}

func (f renderedForm) submit(companyID string) apiResponse {
	f.client.t.Helper()
	var fields []string
	for name, values := range f.getValues() {
		for _, value := range values {
			fields = append(fields, name, value)
		}
	}
	action, _ := findAttribute(f.formNode, "action")
	return f.client.submitForm(action+"?company="+companyID, fields...)
}

func isInactive(control *html.Node, earlier, edits url.Values) bool {
	for ancestor := range control.Ancestors() {
		condition, hasCondition := findAttribute(ancestor, "data-when")
		name, accepted, _ := strings.Cut(condition, "=")
		value := earlier.Get(name)
		if edits.Has(name) {
			value = edits.Get(name)
		}
		if ancestor.Data == "template" || hasCondition && !slices.Contains(strings.Fields(accepted), value) {
			return true
		}
	}
	return false
}

func getControlValue(node *html.Node) (value string, isSent bool) {
	switch node.Data {
	case "input":
		inputType, _ := findAttribute(node, "type")
		_, isChecked := findAttribute(node, "checked")
		value, _ = findAttribute(node, "value")
		return strings.ReplaceAll(value, "\n", ""), isChecked || inputType != "checkbox" && inputType != "radio"
	case "textarea":
		if node.FirstChild != nil {
			value = strings.ReplaceAll(node.FirstChild.Data, "\n", "\r\n")
		}
		return value, true
	case "select":
		for option := range node.ChildNodes() {
			if _, isSelected := findAttribute(option, "selected"); option.Data == "option" && (isSelected || !isSent) {
				value, isSent = findAttribute(option, "value")
			}
		}
	}
	return value, isSent
}

func findAttribute(node *html.Node, key string) (value string, found bool) {
	for _, attribute := range node.Attr {
		if attribute.Key == key {
			return attribute.Val, true
		}
	}
	return "", false
}
