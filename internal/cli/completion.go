package cli

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"toolgate/internal/cli/apiclient"
	"toolgate/internal/cli/term"
)

// safeCompletionPattern excludes shell metacharacters, because some shells expand completion candidates.
var safeCompletionPattern = regexp.MustCompile(`^[\pL\pN_][\pL\pN_.:@/ -]*$`)

// newCompletion returns a completion function whose candidates are the items that list returns.
func newCompletion[T any](loader *envLoader, list func(context.Context, apiclient.Company) ([]T, error), describe func(T) (value, description string)) cobra.CompletionFunc {
	return func(cmd *cobra.Command, _ []string, _ string) (completions []cobra.Completion, _ cobra.ShellCompDirective) {
		_ = loader.wrapCommand(func(ctx context.Context, env *Env, _ []string) error { // shell completion cannot display errors
			items, err := list(ctx, env.Company)
			for _, item := range items {
				if value, description := describe(item); safeCompletionPattern.MatchString(value) && value == term.Escape(value) {
					completions = append(completions, cobra.CompletionWithDesc(value, term.Escape(fmt.Sprintf("%.70s", description))))
				}
			}
			return err
		})(cmd, nil)
		return completions, cobra.ShellCompDirectiveNoFileComp
	}
}

func completeNames[T any](loader *envLoader, resource apiclient.Resource[T]) cobra.CompletionFunc {
	return newCompletion(loader, resource.List, func(item T) (string, string) {
		_, name := resource.Identify(item)
		return name, resource.Kind
	})
}

func completeFlag(cmd *cobra.Command, flag string, complete cobra.CompletionFunc) {
	_ = cmd.RegisterFlagCompletionFunc(flag, complete) // fails only if flag is not defined
}

// completeFirstArg restricts complete to a command's first positional argument.
func completeFirstArg(complete cobra.CompletionFunc) cobra.CompletionFunc {
	return func(cmd *cobra.Command, args []string, prefix string) ([]cobra.Completion, cobra.ShellCompDirective) {
		if len(args) > 0 {
			return nil, cobra.ShellCompDirectiveNoFileComp
		}
		return complete(cmd, args, prefix)
	}
}

// enumFlag is a pflag.Value that accepts only the allowed values, so an invalid value is a usage error before the command runs.
type enumFlag struct {
	target  *string
	allowed []string
}

func (f enumFlag) String() string { return *f.target }
func (f enumFlag) Type() string   { return "value" }

func (f enumFlag) Set(value string) error {
	if *f.target = strings.ReplaceAll(value, "-", "_"); !slices.Contains(f.allowed, *f.target) {
		return errors.New("use one of " + strings.Join(f.allowed, ", "))
	}
	return nil
}

// addEnumFlag defines an enumFlag, and adds the allowed values to its usage text and shell completion.
func addEnumFlag(cmd *cobra.Command, target *string, name, shorthand, defaultValue, usage string, allowed ...string) {
	*target = defaultValue
	cmd.Flags().VarP(enumFlag{target, allowed}, name, shorthand, usage+": "+strings.Join(allowed, ", "))
	completeFlag(cmd, name, cobra.FixedCompletions(allowed, cobra.ShellCompDirectiveNoFileComp))
}

// addResourceFlag defines a string flag whose shell completion lists the names of the objects of resource.
func addResourceFlag[T any](cmd *cobra.Command, loader *envLoader, resource apiclient.Resource[T], target *string, name, shorthand, usage string) {
	cmd.Flags().StringVarP(target, name, shorthand, "", usage)
	completeFlag(cmd, name, completeNames(loader, resource))
}
