-- +goose Up

-- Each column holds a sealed callcontent.Content. Only rows written by version 1 use the three json summary columns.
ALTER TABLE invocations
    ADD sealed_arguments_summary bytea,
    ADD sealed_edited_summary    bytea, -- includes the changes that the approver made
    ADD sealed_result_summary    bytea, -- includes the error message
    ADD sealed_late_summary      bytea, -- of the last response that arrived after the claim's lease expired
    ALTER arguments_summary SET DEFAULT '{}';
ALTER TABLE invocations
    ALTER sealed_arguments_summary SET STORAGE EXTERNAL, ALTER sealed_edited_summary SET STORAGE EXTERNAL,
    ALTER sealed_result_summary SET STORAGE EXTERNAL, ALTER sealed_late_summary SET STORAGE EXTERNAL;
