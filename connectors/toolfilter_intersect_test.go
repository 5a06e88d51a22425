package connectors

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestIntersectAllowsOnlyToolsThatBothFiltersAllow(t *testing.T) {
	first := ToolFilter{IncludeTools: []string{"get_?", "list_*", "put"}, ExcludeTools: []string{"list_users"}}
	second := ToolFilter{IncludeTools: []string{"get_*", "list_orders", "put", "delete"}, ExcludeTools: []string{"list_keys"}}
	assert.Equal(t, ToolFilter{IncludeTools: []string{"list_orders", "put"}, ExcludeTools: []string{"list_keys", "list_users"}}, first.Intersect(second))
	assert.Equal(t, first, first.Intersect(ToolFilter{}))
	assert.Equal(t, first, ToolFilter{}.Intersect(first))
	assert.False(t, first.Intersect(ToolFilter{IncludeTools: []string{"delete"}}).Allows("delete"))
}
