package cli

import (
	"cmp"
	"context"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"strings"

	"github.com/spf13/cobra"

	"toolgate/internal/cli/apiclient"
	"toolgate/internal/cli/term"
	"toolgate/internal/management/manifest"
)

const defaultManifestFile = "toolgate.yaml"

func newExportCommand(loader *envLoader) *cobra.Command {
	var printSchema bool
	cmd := &cobra.Command{
		Use: "export", Short: "Print the configuration as a file for plan and apply", Args: cobra.NoArgs,
		Long:    "Prints the members, groups, agents, stdio templates, connections, profiles, gateways and policies as YAML. It includes the names of secrets, but not their values.",
		Example: "  toolgate export > " + defaultManifestFile,
		RunE: loader.wrapCommand(func(ctx context.Context, env *Env, _ []string) error {
			if printSchema {
				schema, err := env.Client.Get[jsontext.Value](ctx, manifest.SchemaPath)
				if err != nil {
					return err
				}
				return env.Term.Out.PrintJSON(schema)
			}
			exported, err := env.Client.Get[manifest.Exported](ctx, env.Company.BuildPath("/tools/configuration"))
			if err != nil {
				return err
			}
			if env.Term.JSON {
				return env.Term.Out.PrintJSON(exported)
			}
			printProblems(env.Term.Err, "", "warning: ", exported.Warnings)
			return env.Term.Out.WriteRaw(term.EscapeLines(exported.YAML))
		}),
	}
	cmd.Flags().BoolVar(&printSchema, "schema", false, "print the file's JSON Schema instead, for use in an editor")
	return cmd
}

type applyOptions struct {
	path    string
	request manifest.Request
}

func (o *applyOptions) registerFlags(cmd *cobra.Command) {
	cmd.Args = func(_ *cobra.Command, args []string) error {
		if len(args) > 0 {
			return fmt.Errorf("specify the file with -f, as in '-f %s'", args[0])
		}
		return nil
	}
	cmd.Flags().StringVarP(&o.path, "file", "f", defaultManifestFile, "the configuration `file`, or - for standard input")
	cmd.Flags().BoolVar(&o.request.Prune, "prune", false, "also delete the groups, stdio templates, connections, profiles, gateways and policies that are not in the file")
	_ = cmd.MarkFlagFilename("file", "yaml", "yml", "json") // fails only if the flag is not defined
}

func newPlanCommand(loader *envLoader) *cobra.Command {
	var opts applyOptions
	var exitOnChanges bool
	cmd := &cobra.Command{
		Use: "plan", Short: "Show what a configuration file would change, and run its tests",
		RunE: loader.wrapCommand(func(ctx context.Context, env *Env, _ []string) error {
			result, err := submitManifest(ctx, env, "plan", opts)
			if err == nil && exitOnChanges && len(result.Changes) > 0 {
				return newSilentExitError(exitChanges)
			}
			return err
		}),
	}
	opts.registerFlags(cmd)
	cmd.Flags().BoolVar(&exitOnChanges, "exit-code", false, "exit with 8 if the plan has changes")
	return cmd
}

func newApplyCommand(loader *envLoader) *cobra.Command {
	var opts applyOptions
	var version int64
	cmd := &cobra.Command{
		Use: "apply", Short: "Apply a configuration file atomically",
		Long: "Applies a file in one transaction, if its tests pass, and shows the changes. It deletes objects only with --prune.",
	}
	cmd.RunE = loader.wrapCommand(func(ctx context.Context, env *Env, _ []string) error {
		if cmd.Flags().Changed("if-version") {
			opts.request.IfVersion = &version
		}
		_, err := submitManifest(ctx, env, "apply", opts)
		return err
	})
	opts.registerFlags(cmd)
	cmd.Flags().Int64Var(&version, "if-version", 0, "apply only if the configuration is still at this `version`, as reported by plan")
	return cmd
}

// submitManifest sends the file to the server and prints the result. action is "plan" or "apply".
func submitManifest(ctx context.Context, env *Env, action string, opts applyOptions) (result manifest.Result, err error) {
	if opts.request.YAML, err = env.Term.ReadFile(ctx, opts.path); errors.Is(err, fs.ErrNotExist) {
		return result, newExitError(exitError, "there is no file %s; specify one with -f, or create one with 'toolgate export'", opts.path)
	} else if err != nil {
		return result, err
	}
	opts.request.YAML = cmp.Or(opts.request.YAML, "\n") // an empty file gets a parse error instead of "yaml is required"
	stopSpinner := env.Term.Err.StartSpinner("Validating " + opts.path + " and discovering the tools of new connections")
	result, err = env.Client.Post[manifest.Result](ctx, env.Company.BuildPath("/tools/configuration/"+action), opts.request)
	stopSpinner()
	switch apiErr := apiclient.GetError(err); apiErr.Code {
	case manifest.CodeInvalid:
		return result, reportInvalidManifest(env.Term, opts.path, apiErr)
	case manifest.CodeTestsFailed:
		err = json.Unmarshal(apiErr.Details, &result)
	}
	if err = env.Term.PrintResult(result, err, func() { printManifestResult(env.Term, opts.path, result) }); err == nil && result.CountFailedTests() > 0 {
		err = newExitError(exitInvalid, "%d of %s failed, and nothing was applied", result.CountFailedTests(), term.FormatCount(len(result.Tests), "test"))
	}
	return result, err
}

func reportInvalidManifest(t *term.Terminal, path string, apiErr *apiclient.Error) error {
	var problems []manifest.Problem
	err := json.Unmarshal(apiErr.Details, &problems)
	if printProblems(t.Err, path, "", problems); err == nil && t.JSON {
		err = t.Out.PrintJSON(map[string][]manifest.Problem{"problems": problems})
	}
	if apiErr.Status == http.StatusForbidden {
		return newSilentExitError(exitAuth)
	}
	return cmp.Or(err, newSilentExitError(exitInvalid))
}

// printProblems uses the path:line format, which editors and CI systems turn into links.
func printProblems(out *term.Writer, path, severity string, problems []manifest.Problem) {
	for _, problem := range problems {
		if problem.Line > 0 {
			out.Printf("%s:%d: ", path, problem.Line)
		}
		out.Printf("%s%s\n", term.Yellow.Apply(severity), problem.Message)
	}
}

var diffLineStyles = map[byte]term.Style{'+': term.Green, '-': term.Red, ' ': term.Faint}

func printManifestResult(t *term.Terminal, path string, result manifest.Result) {
	for _, change := range result.Changes {
		t.Out.Printf("%s %s %s\n", colorStatus(change.Action), change.Kind, term.Bold.Apply(change.Name))
		for _, line := range change.Diff {
			t.Out.Printf("  %s\n", diffLineStyles[line[0]].Apply(line))
		}
		t.Out.Printf("\n")
	}
	printProblems(t.Err, path, "warning: ", result.Warnings)
	for _, test := range result.Tests {
		if !test.Passed {
			t.Out.Printf("%s %s:%d: %s: %s\n", term.Red.Apply("✗"), path, test.Line, term.Bold.Apply(test.Name), test.Failure)
		}
	}
	if passedCount := len(result.Tests) - result.CountFailedTests(); passedCount > 0 {
		t.Out.PrintSuccess("%s passed", term.FormatCount(passedCount, "test"))
	}
	var totals []string
	counts := result.CountChanges()
	for _, action := range []string{manifest.ActionCreate, manifest.ActionUpdate, manifest.ActionDelete, manifest.ActionDiscover, manifest.ActionReorder} {
		if counts[action] > 0 {
			totals = append(totals, fmt.Sprintf("%s %d", action, counts[action]))
		}
	}
	switch summary := strings.Join(totals, ", "); {
	case result.Applied:
		t.Out.PrintSuccess("Applied as version %d: %s", result.ConfigVersion, summary)
	case summary == "":
		t.Out.Printf("No changes: version %d matches the file.\n", result.ConfigVersion)
	default:
		t.Out.Printf("Plan, against version %d: %s\n", result.ConfigVersion, summary)
	}
}
