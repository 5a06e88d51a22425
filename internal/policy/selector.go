package policy

// Selector is the part of a policy that tests a call's caller and tool, without the conditions on its arguments and time.
type Selector struct{ constraints []constraint }

// CompileSelector returns the policy's Selector, or an error if its selectors are invalid. It ignores conditions that are invalid.
func (p Policy) CompileSelector() (Selector, error) {
	_, err := parseSelectors(p.Selectors)
	return Selector{compileRule(&Policy{Type: TypeAllow, Selectors: p.Selectors, Conditions: p.Conditions}, newFieldTree()).constraints}, err
}

// SelectsCall reports whether the selector matches a call of tool by caller.
func (s Selector) SelectsCall(tool *Tool, caller *Caller) bool {
	var attributes callAttributes
	attributes.setCaller(caller)
	attributes.setTool(tool)
	return findUnmetConstraint(s.constraints, &attributes) == nil
}
