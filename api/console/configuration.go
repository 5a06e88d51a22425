package console

import (
	"net/http"
	"strings"

	"toolgate/internal/management/manifest"
	"toolgate/internal/platform/jsonapi"
)

type configurationHandler struct{ manifest *manifest.Service }

func (h configurationHandler) listEndpoints() []endpoint {
	return []endpoint{
		newPage("/configuration", newResultRenderer("configuration", "Configuration", h.manifest.Export)),
		newPage("/configuration.yaml", h.downloadConfiguration),
		newPost("/configuration/plan", h.showPlan),
		newActionFunc("/configuration/apply", h.manifest.Apply, func(rc *requestContext, out manifest.Result) error {
			return rc.redirect("/configuration", "Applied "+formatCount(len(out.Changes), "change"))
		}),
	}
}

func (h configurationHandler) downloadConfiguration(rc *requestContext) error {
	exported, err := callService(rc, h.manifest.Export, jsonapi.None{})
	if err == nil {
		rc.Gin.Header("Content-Disposition", `attachment; filename="toolgate.yaml"`)
		rc.Gin.Data(http.StatusOK, "application/yaml", []byte(exported.YAML))
	}
	return err
}

// planPage is the changes that a file would make, or its validation errors. Its form applies File only if the configuration version is unchanged.
type planPage struct {
	manifest.Result
	File     string
	Prune    bool
	Problems []manifest.Problem
}

func (h configurationHandler) showPlan(rc *requestContext) error {
	result, err := submitForm(rc, h.manifest.Plan)
	page := planPage{result, rc.getFormValue("yaml:secret"), rc.getFormValue("prune:json") != "", manifest.GetProblems(err)}
	if err != nil && page.Problems == nil {
		return err
	}
	return rc.renderPage("plan", "Plan", page)
}

// GetLine returns the line of File with the given 1-based number.
func (p planPage) GetLine(number int) string {
	for line := range strings.Lines(p.File) {
		if number--; number == 0 {
			return strings.TrimSpace(line)
		}
	}
	return ""
}

func (p planPage) CountDeletions() int { return p.CountChanges()[manifest.ActionDelete] }
