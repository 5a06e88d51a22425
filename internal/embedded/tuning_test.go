package embedded

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"go.temporal.io/server/common/dynamicconfig"
	"go.temporal.io/server/common/log"
)

func TestServerVersionCheckIsOff(t *testing.T) {
	for _, useFastPaths := range []bool{true, false} {
		settings := dynamicconfig.NewCollection(buildDynamicConfig(useFastPaths), log.NewNoopLogger())
		assert.False(t, dynamicconfig.EnableServerVersionCheck.Get(settings)())
	}
}
