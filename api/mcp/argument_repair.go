package mcp

import (
	"encoding/json/jsontext"
	"encoding/json/v2"

	"toolgate/internal/configuration/toolschema"
	"toolgate/internal/execution/invocation"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/jsonapi"
)

// decodeArguments decodes and validates the arguments of a built-in tool. It sets r.repair if they had to be repaired.
func decodeArguments[T any](r *request, target *T) error {
	defaults := *target
	err := jsonapi.Decode(jsonapi.CoalesceObject(r.params.Arguments), target)
	if err != nil {
		var repaired jsontext.Value
		if repaired, r.repair = toolschema.GetCompiled(r.findBuiltInSchema()).Repair(r.params.Arguments); r.repair != nil {
			*target = defaults
			err = jsonapi.Decode(repaired, target)
		}
	}
	if apiErr := apierror.From(err); apiErr != nil {
		return &apierror.Error{Kind: apierror.KindInBand, Code: "invalid_parameters", Message: "The arguments do not match the schema of " + r.params.Name, Issues: apiErr.Issues}
	}
	return nil
}

// findBuiltInSchema returns the inputSchema of the built-in tool r.params.Name.
func (r request) findBuiltInSchema() jsontext.Value {
	for _, definition := range append(buildOnDemandDefinitions(r.gateway.OnDemandToolsConfig), waitToolDefinition) {
		var tool toolDefinition
		if json.Unmarshal(definition, &tool) == nil && tool.Name == r.params.Name {
			return tool.InputSchema
		}
	}
	return nil
}

// getVisibleRepair returns the stored repair of inv, unless that would describe the schema of a tool that the caller cannot list.
func (x *exchange) getVisibleRepair(inv *invocation.Invocation) *toolschema.ArgumentRepair {
	if inv.ArgumentRepair == nil {
		return nil
	}
	if tool := x.snapshot.Catalog.FindByEntryID(inv.EntryID); tool == nil || len(filterVisibleTools(x, tool)) == 0 {
		return nil
	}
	return inv.ArgumentRepair
}

// newToolResultReply is newResultReply for a tool result, to which it adds the notice of r.repair.
func (r request) newToolResultReply(resultParts ...[]byte) reply {
	return r.newResultReply(addRepairToResult(resultParts, r.repair)...)
}

// addRepairToResult returns result unchanged if repair is nil.
func addRepairToResult(result [][]byte, repair *toolschema.ArgumentRepair) [][]byte {
	if repair == nil {
		return result
	}
	return appendNotice(result, repair.Notice, "toolgate/repaired", repair)
}

// addRepairToError returns failure unchanged if repair is nil.
func addRepairToError(failure rpcError, repair *toolschema.ArgumentRepair) rpcError {
	if repair != nil {
		failure.Message, failure.Data.Repaired = failure.Message+" "+repair.Notice, repair
	}
	return failure
}
