package policy

// ListRiskLevels returns the levels in a class by which lists are filtered: read, write (which includes destructive) or destructive.
func ListRiskLevels(class string) (levels []string) {
	isInClass := map[string]func(Risk) bool{"read": Risk.IsRead, "write": Risk.IsWrite, "destructive": Risk.IsDestructive}[class]
	for _, level := range riskLevels {
		if isInClass != nil && isInClass(level) {
			levels = append(levels, string(level))
		}
	}
	return levels
}
