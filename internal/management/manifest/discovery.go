package manifest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"golang.org/x/sync/errgroup"

	"toolgate/internal/configuration/catalog"
	"toolgate/internal/management/mcpconfig"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/jsonapi"
)

const maxConcurrentPreviews = 8

// toolPreview is the result of catalog's PreviewTools for one connection.
type toolPreview struct {
	catalog.ToolPreview
	err error
}

// previewTools lists the upstream tools of the file's undiscovered connections, by connection key.
// It runs before the transaction, so that a slow upstream does not hold the lock on the company's configuration.
func previewTools(ctx context.Context, s *session) (map[string]toolPreview, error) {
	if err := cmp.Or(s.loadExternalNames(ctx), s.loadConnections(ctx)); err != nil {
		return nil, err
	}
	var undiscovered []connectionSpec
	for _, source := range s.root.get("connections").getChildren() {
		source = source.clone()
		source.delete("application") // the application may not exist until the file is applied
		c, err := newReconciler(s, &connectionSection{}).decode(ctx, source)
		existing, exists := s.connections[c.Key]
		needsDiscovery := existing.LastCatalogRefreshAt == nil && c.Status == statusActive && c.Enabled
		if err == nil && c.Status != statusArchived && (!exists || needsDiscovery) { // apply reports err later
			undiscovered = append(undiscovered, c)
		}
	}
	previews := make([]toolPreview, len(undiscovered))
	var group errgroup.Group
	group.SetLimit(maxConcurrentPreviews)
	for i, c := range undiscovered {
		group.Go(func() error {
			if previews[i].ToolPreview, previews[i].err = s.services.Catalog.Syncer.PreviewTools(ctx, s.actor, c.toRequest()); apierror.From(previews[i].err) != nil {
				return nil
			}
			return previews[i].err
		})
	}
	err := group.Wait()
	byKey := map[string]toolPreview{}
	for i, c := range undiscovered {
		byKey[c.Key] = previews[i]
	}
	return byKey, err
}

// finishApply stores each of s.previews as the baseline of its connection, unless that connection has been discovered since.
func (s *connectionSection) finishApply(ctx context.Context) error {
	if err := s.loadConnections(ctx); err != nil {
		return err
	}
	for _, key := range slices.Sorted(maps.Keys(s.previews)) {
		c, preview := s.connections[key], s.previews[key]
		if c.Transport == mcpconfig.TransportLocal { // the file may have changed its template; this preview starts no process
			preview.ToolPreview, preview.err = s.services.Catalog.Syncer.PreviewTools(ctx, s.actor, newConnectionSpec(c).toRequest())
		}
		switch {
		case c.LastCatalogRefreshAt != nil:
		case errors.Is(preview.err, catalog.ErrSaveRequired):
			s.deferredConnections = append(s.deferredConnections, c)
		case preview.err != nil:
			s.addUndiscoveredWarning(key, preview.err)
		default:
			entries, err := s.services.Catalog.Syncer.SaveBaseline(ctx, s.actor, c.ID, preview.ToolPreview)
			if err != nil {
				return annotateWithLine(&node{line: s.lines[objectKey{"connection", key}]}, err)
			}
			s.extraChanges = append(s.extraChanges, newDiscoveryChange(key, entries))
		}
	}
	return s.loadConnections(ctx)
}

func (s *session) addUndiscoveredWarning(key string, cause error) {
	s.addWarning(s.lines[objectKey{"connection", key}], "the tools of %s are not known yet, and rules that refer to them take effect after its first discovery: %v", key, cause)
}

func newDiscoveryChange(key string, tools []catalog.Entry) Change {
	change := Change{Action: ActionDiscover, Kind: "connection", Name: key}
	for _, tool := range tools {
		change.Diff = append(change.Diff, fmt.Sprintf("+ %s (%s)", tool.Name, tool.RiskLevel))
	}
	return change
}

// discoverDeferred refreshes the connections that could not be previewed. If isApplied is false, it only adds a warning for each.
func discoverDeferred(ctx context.Context, s *session, connections []catalog.Connection, isApplied bool, result *Result) (err error) {
	changeCount := len(result.Changes)
	for _, c := range connections {
		if !isApplied {
			s.addUndiscoveredWarning(c.Key, catalog.ErrSaveRequired)
		} else if refreshed, err := s.services.Catalog.Syncer.Refresh(ctx, s.actor, jsonapi.ByID{ID: c.ID}); err != nil {
			s.addUndiscoveredWarning(c.Key, cmp.Or(apierror.From(err), apierror.Unprocessable("the refresh failed")))
		} else {
			result.Changes = append(result.Changes, newDiscoveryChange(c.Key, refreshed.Catalog))
		}
	}
	if result.Warnings = append(result.Warnings, s.warnings...); len(result.Changes) > changeCount {
		result.Applied = true
		result.ConfigVersion, err = s.getConfigVersion(ctx)
	}
	return err
}
