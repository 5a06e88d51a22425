package catalog

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"

	"toolgate/internal/policy"
)

func TestBareNameCannotTakeShortNameOfAnotherTool(t *testing.T) {
	const maxLength = 24
	var earlierName, laterName string
	namesByShortName := map[string]string{}
	for index := 0; earlierName == ""; index++ { // the hash has 32 bits, so about 80,000 names contain a collision
		laterName = fmt.Sprintf("shop__refund_order_number_%d", index)
		shortName := shortenName(laterName, maxLength, 0)
		earlierName, namesByShortName[shortName] = namesByShortName[shortName], laterName
	}
	c := &Catalog{Tools: []*Tool{
		{Tool: policy.Tool{GatewayName: "other__" + earlierName}, BareName: earlierName},
		{Tool: policy.Tool{GatewayName: laterName}, BareName: "refund"},
	}}
	assert.Equal(t, laterName, c.GetShortNames(maxLength).Expand(shortenName(laterName, maxLength, 0)))
}
