//go:build noembed

package main

import (
	"context"
	"errors"
	"log/slog"

	"toolgate/internal/platform/temporalconn"
)

func startEmbedded(context.Context, temporalconn.EmbeddedOptions, *slog.Logger) (temporalconn.Servers, error) {
	return temporalconn.Servers{}, errors.New("this build has no embedded servers: run serve or worker with --database-url and --temporal-address")
}
