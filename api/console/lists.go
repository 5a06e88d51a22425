package console

import (
	"slices"
	"strings"

	"toolgate/api/route"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

const rowsPerPage = 50

// getPaging returns the paging parameters from the URL's cursor.
func (rc *requestContext) getPaging() jsonapi.Paging {
	cursor, _ := ids.Parse(rc.GetQueryParam("cursor")) // an invalid cursor selects the first page
	return jsonapi.Paging{Limit: rowsPerPage, Cursor: cursor}
}

// newListPage returns an endpoint that renders one page of list's result with the template name.
func newListPage[Out any](path, name, title string, list route.Handler[jsonapi.Paging, Out]) endpoint {
	return newPage(path, func(rc *requestContext) error {
		out, err := callService(rc, list, rc.getPaging())
		if err != nil {
			return err
		}
		return rc.renderPage(name, title, out)
	})
}

// rowPage is one page of a list that is filtered, counted and paginated in memory.
type rowPage[T any] struct {
	Rows  []T
	Total int
	jsonapi.Page
}

func paginate[T any](rc *requestContext, items []T, getID func(T) ids.UUID) rowPage[T] {
	paging := rc.getPaging()
	start := slices.IndexFunc(items, func(row T) bool { return getID(row) == paging.Cursor }) + 1
	page := rowPage[T]{Total: len(items)}
	page.Rows, page.Page = jsonapi.Paginate(paging, items[start:], getID)
	return page
}

// matchesSearch reports whether any of texts contains the query parameter search, ignoring case.
func (rc *requestContext) matchesSearch(texts ...string) bool {
	search := strings.ToLower(strings.TrimSpace(rc.GetQueryParam("search")))
	return search == "" || slices.ContainsFunc(texts, func(text string) bool { return strings.Contains(strings.ToLower(text), search) })
}

// findIndex returns the index of the first item that matches, or a not-found error for objectName.
func findIndex[T any](items []T, objectName string, matches func(T) bool) (int, error) {
	if index := slices.IndexFunc(items, matches); index >= 0 {
		return index, nil
	}
	return 0, apierror.NotFound(objectName)
}
