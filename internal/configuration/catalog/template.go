package catalog

import (
	"context"
	"encoding/json/jsontext"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/connectors"
	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/sandbox"
)

const maxSandboxPaths = 100

// CodeTemplateInUse is the error code for deleting a template that a connection refers to.
const CodeTemplateInUse = "stdio_template_in_use"

// Templates manages the stdio commands that an instance admin has approved.
type Templates struct {
	pool               db.Store
	buildSandboxPolicy func(connectors.Template) sandbox.Policy
}

// TemplateFields describe a command that connections may run.
type TemplateFields struct {
	TemplateID  string                    `json:"templateId" validate:"key,max=160"`
	Name        string                    `json:"name" validate:"name"`
	Description *string                   `json:"description" validate:"omitempty,max=4000"`
	Command     string                    `json:"command" validate:"notblank,max=4096"`
	Args        []string                  `json:"args" validate:"max=100,dive,max=65536"`
	Cwd         string                    `json:"cwd,omitzero" validate:"max=4096"`
	Sandbox     connectors.SandboxSetting `json:"sandbox"`
	EnvKeys     []string                  `json:"envKeys" validate:"max=200,unique,dive,max=160"`
	Tools       []TemplateTool            `json:"tools" validate:"max=500,unique=Name,dive"`
}

// TemplateTool is an MCP tool definition.
type TemplateTool struct {
	Name        string         `json:"name" validate:"notblank,max=512"`
	InputSchema jsontext.Value `json:"inputSchema,omitzero" validate:"object"`
	OtherFields jsontext.Value `json:",embed"`
}

// Template is an approved command.
type Template struct {
	ID        ids.UUID `json:"id"`
	CompanyID ids.UUID `json:"companyId"`
	TemplateFields
	TemplatePreview
	Status          string     `json:"status"`
	DisabledReason  *string    `json:"disabledReason"`
	DisabledAt      *time.Time `json:"disabledAt"`
	CreatedByUserID ids.UUID   `json:"createdByUserId"`
	CreatedAt       time.Time  `json:"createdAt"`
	UpdatedAt       time.Time  `json:"updatedAt"`
}

var templateColumns = db.ListColumns[Template]("stdio_templates")

type TemplateList struct {
	Templates []Template `json:"templates"`
}

// List lists the company's templates, including disabled ones.
func (s *Templates) List(ctx context.Context, actor access.Actor, _ jsonapi.None) (list TemplateList, err error) {
	list.Templates, err = db.QueryAll[Template](ctx, s.pool, `SELECT `+templateColumns+` FROM stdio_templates WHERE company_id = $1 ORDER BY template_id`, actor.CompanyID)
	for index, t := range list.Templates {
		list.Templates[index].TemplatePreview = s.buildPreview(t.TemplateFields)
	}
	return list, err
}

// NewTemplate is a request to approve a command.
type NewTemplate struct {
	TemplateFields
	Replace bool `json:"replace,omitzero"` // also replace an active template with the same templateId
}

// Create approves a command. It replaces a disabled template with the same templateId.
func (s *Templates) Create(ctx context.Context, actor access.Actor, in NewTemplate) (Template, error) {
	if err := access.InstanceAdminInCompany.Check(actor); err != nil {
		return Template{}, err
	}
	if err := in.validate(); err != nil {
		return Template{}, err
	}
	preview := s.buildPreview(in.TemplateFields)
	return audit.ChangeConfig(ctx, s.pool, actor, "tool_stdio_template.created", func(tx pgx.Tx, entry *audit.Entry) (Template, error) {
		t, err := db.QueryOne[Template](ctx, tx, "Template", `
			INSERT INTO stdio_templates (id, company_id, template_id, name, description, command, args, env_keys, tools, status, created_by_user_id, cwd, sandbox)
			VALUES ($1, $2, $3, $4, $5, $6, coalesce($7::text[], '{}'), coalesce($8::text[], '{}'), $9, 'active', $10, $11, $12)
			ON CONFLICT (company_id, template_id) DO UPDATE SET name = $4, description = $5, command = $6, args = excluded.args,
				env_keys = excluded.env_keys, tools = $9, status = 'active', disabled_reason = NULL, disabled_at = NULL,
				created_by_user_id = $10, cwd = $11, sandbox = $12, updated_at = now()
			WHERE stdio_templates.status = 'disabled' OR $13 RETURNING `+templateColumns,
			ids.New(), actor.CompanyID, in.TemplateID, in.Name, in.Description, in.Command, in.Args, in.EnvKeys, jsonapi.MustMarshal(in.Tools), actor.UserID,
			in.Cwd, jsonapi.MustMarshal(in.Sandbox), in.Replace)
		if apierror.IsNotFound(err) {
			return t, apierror.Conflict("stdio_template_exists", "The template %q exists; set replace, or disable it first", in.TemplateID)
		}
		*entry, t.TemplatePreview = audit.Entry{ID: t.ID, After: t.TemplateFields}, preview
		if err == nil && t.Sandbox.Off {
			_, err = audit.RecordEvent(ctx, tx, actor, audit.Event{
				Action: "tool_stdio_template.sandbox_disabled", EntityType: "tool_stdio_template", EntityID: string(t.ID), Details: map[string]string{"templateId": t.TemplateID},
			})
		}
		return t, err
	})
}

func (f TemplateFields) validate() error {
	if !filepath.IsAbs(f.Command) && strings.ContainsAny(f.Command, "/ \t\n") {
		return apierror.InvalidField("command", "must be one program, as an absolute path or a name on PATH; its arguments go in args")
	}
	if index := slices.IndexFunc(f.EnvKeys, func(key string) bool { return !envNamePattern.MatchString(key) }); index >= 0 {
		return apierror.InvalidField(fmt.Sprintf("envKeys.%d", index), "must be a variable's name, of letters, digits and _")
	}
	const absoluteRule = "must be an absolute path on the worker"
	if f.Cwd != "" && !isAbsolutePath(f.Cwd) {
		return apierror.InvalidField("cwd", absoluteRule)
	}
	for field, paths := range map[string][]string{"sandbox.readOnly": f.Sandbox.ReadOnly, "sandbox.writable": f.Sandbox.Writable} {
		if len(paths) > maxSandboxPaths {
			return apierror.InvalidField(field, fmt.Sprintf("must have at most %d paths", maxSandboxPaths))
		}
		if index := slices.IndexFunc(paths, func(path string) bool { return !isAbsolutePath(path) }); index >= 0 {
			return apierror.InvalidField(fmt.Sprintf("%s.%d", field, index), absoluteRule)
		}
	}
	return nil
}

func isAbsolutePath(path string) bool {
	return filepath.IsAbs(path) && len(path) <= 4096 && !strings.ContainsRune(path, 0)
}

// DisableTemplateRequest is a request to revoke a template's approval.
type DisableTemplateRequest struct {
	TemplateID string  `json:"-" path:"templateId"`
	Reason     *string `json:"reason" validate:"omitempty,max=4000"`
}

// Disable causes all further calls on the template's connections to be denied. Their workers then stop the processes.
func (s *Templates) Disable(ctx context.Context, actor access.Actor, in DisableTemplateRequest) (Template, error) {
	return audit.ChangeConfig(ctx, s.pool, actor, "tool_stdio_template.disabled", func(tx pgx.Tx, entry *audit.Entry) (Template, error) {
		t, err := db.QueryOne[Template](ctx, tx, "Stdio template", `
			UPDATE stdio_templates SET status = 'disabled', disabled_reason = coalesce($3, disabled_reason),
				disabled_at = coalesce(disabled_at, now()), updated_at = now()
			WHERE company_id = $1 AND template_id = $2 RETURNING `+templateColumns, actor.CompanyID, in.TemplateID, in.Reason)
		t.TemplatePreview = s.buildPreview(t.TemplateFields)
		*entry = audit.Entry{ID: t.ID, After: t}
		return t, err
	})
}

// TemplateRef identifies a template in a route's path.
type TemplateRef struct {
	TemplateID string `json:"-" path:"templateId"`
}

// Delete deletes a template that only archived connections, or none, refer to.
func (s *Templates) Delete(ctx context.Context, actor access.Actor, in TemplateRef) (Template, error) {
	return audit.ChangeConfig(ctx, s.pool, actor, "tool_stdio_template.deleted", func(tx pgx.Tx, entry *audit.Entry) (Template, error) {
		t, err := db.QueryOne[Template](ctx, tx, "Stdio template", `
			DELETE FROM stdio_templates WHERE company_id = $1 AND template_id = $2 RETURNING `+templateColumns, actor.CompanyID, in.TemplateID)
		if err != nil {
			return t, err
		}
		keys, err := db.QueryValues[string](ctx, tx, `
			SELECT key FROM connections WHERE company_id = $1 AND transport = 'local_stdio' AND status <> 'archived' AND config->>'templateId' = $2`,
			actor.CompanyID, in.TemplateID)
		if len(keys) > 0 {
			return t, apierror.Conflict(CodeTemplateInUse, "The template %q is used by the connections %q; remove them, or disable the template", in.TemplateID, keys)
		}
		*entry, t.TemplatePreview = audit.Entry{ID: t.ID, Before: t.TemplateFields}, s.buildPreview(t.TemplateFields)
		return t, err
	})
}

// TemplatePreview lists the access that a template's process would have on the host that serves the request.
type TemplatePreview struct {
	// Grants is null if the sandbox is off.
	Grants *sandbox.Access `json:"grants" db:"-"`
}

// Preview validates a template and returns its grants. It stores nothing.
func (s *Templates) Preview(_ context.Context, _ access.Actor, in TemplateFields) (TemplatePreview, error) {
	if err := in.validate(); err != nil {
		return TemplatePreview{}, err
	}
	return s.buildPreview(in), nil
}

func (s *Templates) buildPreview(f TemplateFields) TemplatePreview {
	if f.Sandbox.Off {
		return TemplatePreview{}
	}
	policy := s.buildSandboxPolicy(connectors.Template{Command: f.Command, Args: f.Args, Cwd: f.Cwd, Sandbox: f.Sandbox})
	return TemplatePreview{new(policy.DescribeAccess())}
}

// GrantLine is one row in the description of a template's grants.
type GrantLine struct{ Label, Value string }

// ListGrantLines describes the grants for the console and the CLI.
func (p TemplatePreview) ListGrantLines() []GrantLine {
	grants := p.Grants
	if grants == nil {
		return []GrantLine{{"Sandbox off", "It can read Toolgate's keys and database, and all other files of Toolgate's user"}}
	}
	formatPaths := func(paths []string, note string) string {
		if len(paths) == 0 {
			return ""
		}
		return strings.Join(paths, ", ") + note
	}
	network := "on"
	if !grants.Network {
		network = "off"
	} else if len(grants.BlockedPorts) > 0 {
		network = fmt.Sprint("on, except for the TCP ports ", grants.BlockedPorts)
	}
	return slices.DeleteFunc([]GrantLine{
		{"Read and write", formatPaths(slices.Concat(grants.Writable, []string{"its own HOME and TMPDIR"}), "")},
		{"Read only", formatPaths(slices.Concat(grants.ReadOnly, []string{"system directories"}), "")},
		{"Hidden", formatPaths(grants.Hidden, " (file names stay visible; parent directories cannot get new entries)")},
		{"Write-protected", formatPaths(grants.WriteProtected, " (parent directories cannot get new entries)")},
		{"Not granted", formatPaths(grants.Rejected, " (protected, or missing on this host; a worker grants a missing path once it exists there)")},
		{"Network", network},
	}, func(line GrantLine) bool { return line.Value == "" })
}

// templatesByID maps templateId to a company's approved stdio command.
type templatesByID = map[string]connectors.Template

func loadTemplates(ctx context.Context, q db.Querier, companyID ids.UUID) (templatesByID, error) {
	rows, err := db.QueryAll[struct {
		TemplateID string
		connectors.Template
	}](ctx, q, `SELECT template_id, command, args, cwd, sandbox, env_keys, tools, status = 'disabled' AS disabled FROM stdio_templates WHERE company_id = $1`, companyID)
	templates := templatesByID{}
	for _, row := range rows {
		templates[row.TemplateID] = row.Template
	}
	return templates, err
}
