package toolschema

// ListPropertyNames returns the names of the properties that the schema declares at any depth.
// isComplete is false if the schema has an object whose members it does not list.
func (f *FieldFinder) ListPropertyNames() (names []string, isComplete bool) {
	_, isComplete = f.root.(map[string]any)
	var visit func(value any)
	visit = func(value any) {
		switch value := value.(type) {
		case []any:
			for _, item := range value {
				visit(item)
			}
		case map[string]any:
			properties, _ := value["properties"].(map[string]any)
			for name := range properties {
				names = append(names, name)
			}
			additional := value["additionalProperties"]
			if value["type"] == "object" && len(properties) == 0 && additional == nil || additional != nil && additional != false || value["patternProperties"] != nil {
				isComplete = false
			}
			for _, member := range value {
				visit(member)
			}
		}
	}
	visit(f.root)
	return names, isComplete
}
