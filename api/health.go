package api

import (
	"context"
	"net/http"
	"time"

	"toolgate/api/route"
	"toolgate/internal/access"
	"toolgate/internal/platform/jsonapi"
)

const healthTimeout = 2 * time.Second

// HealthCheck tests one condition for /api/health.
type HealthCheck struct {
	Code string
	// IsWarning reports a failure without changing the status, because calls can still complete.
	IsWarning bool
	// Run returns nil if the condition holds. Unauthenticated callers read the error's text.
	Run func(context.Context) error
}

// Health has Status "ok" only while a call could run to completion. Otherwise Code and Reason identify the first failed check.
type Health struct {
	Status   string          `json:"status"`
	Code     string          `json:"code,omitzero"`
	Reason   string          `json:"reason,omitzero"`
	Warnings []HealthWarning `json:"warnings,omitempty"`
}

// HealthWarning is a condition that needs an operator, but does not stop calls.
type HealthWarning struct {
	Code   string `json:"code"`
	Reason string `json:"reason"`
}

// StatusCode implements route.StatusCoder.
func (h Health) StatusCode() int {
	if h.Status != "ok" {
		return http.StatusServiceUnavailable
	}
	return http.StatusOK
}

func (s *Server) newHealthRoute() route.Route {
	return route.Get("/api/health", access.Public, "Check whether a call could run to completion", s.getHealth)
}

func (s *Server) getHealth(ctx context.Context, _ access.Actor, _ jsonapi.None) (Health, error) {
	ctx, cancel := context.WithTimeout(ctx, healthTimeout)
	defer cancel()
	var warnings []HealthWarning
	for _, check := range s.HealthChecks {
		err := check.Run(ctx)
		if err == nil {
			continue
		}
		if !check.IsWarning {
			return Health{Status: "unavailable", Code: check.Code, Reason: err.Error()}, nil
		}
		warnings = append(warnings, HealthWarning{Code: check.Code, Reason: err.Error()})
	}
	return Health{Status: "ok", Warnings: warnings}, nil
}
