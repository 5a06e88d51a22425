package sqlquery

import "strings"

const (
	maxAliasLength  = 59 // PostgreSQL truncates a name to 63 bytes, so a longer alias has several spellings
	maxAliasColumns = 64
)

func (p *parser) parseStatement() {
	switch {
	case p.accept("show"):
		for p.require(p.peek(0).kind == kindWord); p.peek(0).kind != kindEnd && !p.peek(0).isAnyOf(";"); {
			next := p.advance()
			p.require(next.kind != kindSymbol && !next.isAnyOf("into", "where") || next.isAnyOf("."))
		}
	case p.acceptAnyOf("describe", "desc"):
		p.parseQualifiedName()
	case p.accept("pragma"):
		if p.require(p.acceptAnyOf(schemaPragmas...)); p.accept("(") {
			p.require(p.advance().kind != kindSymbol)
			p.expect(")")
		}
	case p.accept("explain"):
		p.parseExplainOptions()
		p.parseQuery()
	default:
		p.parseQuery()
	}
}

// parseExplainOptions accepts ANALYZE, because the query that it executes must itself be read-only.
func (p *parser) parseExplainOptions() {
	p.accept("analyze")
	switch {
	case p.accept("query", "plan"), p.accept("verbose"):
	case p.accept("format", "="):
		p.parseName()
	case p.accept("("):
		p.parseList(func() {
			p.require(p.acceptAnyOf("analyze", "buffers", "costs", "format", "settings", "summary", "timing", "verbose"))
			p.acceptAnyOf("text", "json", "xml", "yaml", "true", "false", "on", "off")
		})
		p.expect(")")
	}
}

func (p *parser) isAtQuery() bool { return p.peek(0).isAnyOf("select", "with", "values") }

func (p *parser) parseQuery() {
	if p.accept("with") {
		p.accept("recursive")
		p.parseList(func() {
			p.parseName()
			p.parseColumnNames()
			p.expect("as")
			_ = p.accept("materialized") || p.accept("not", "materialized")
			p.parseParenthesized(p.parseQuery)
		})
	}
	p.parseQueryTerm()
	p.parseQuerySuffix()
}

func (p *parser) parseQueryTerm() {
	switch {
	case p.accept("select"):
		p.parseSelect()
	case p.accept("values"):
		p.parseExpressions()
	default:
		p.parseParenthesized(p.parseQuery)
	}
}

// parseQuerySuffix parses the set operations, order and limits that may follow a query's first term.
func (p *parser) parseQuerySuffix() {
	for p.acceptAnyOf("union", "intersect", "except") {
		p.acceptAnyOf("all", "distinct")
		p.parseQueryTerm()
	}
	p.parseOrderBy()
	if p.accept("limit") && !p.accept("all") {
		p.parseExpressions()
	}
	if p.accept("offset") {
		p.parseExpression()
		p.acceptAnyOf("row", "rows")
	}
	if p.accept("limit") {
		p.parseExpression()
	}
	if p.accept("fetch", "first") || p.accept("fetch", "next") {
		if !p.peek(0).isAnyOf("row", "rows") {
			p.parseExpression()
		}
		p.require(p.acceptAnyOf("row", "rows") && (p.accept("only") || p.accept("with", "ties")))
	}
}

func (p *parser) parseOrderBy() {
	if p.accept("order", "by") {
		p.parseList(func() {
			p.parseExpression()
			p.acceptAnyOf("asc", "desc")
			_ = p.accept("nulls", "first") || p.accept("nulls", "last")
		})
	}
}

func (p *parser) parseSelect() {
	if p.accept("distinct", "on") {
		p.parseParenthesized(p.parseExpressions)
	}
	p.acceptAnyOf("all", "distinct")
	p.parseList(func() {
		if !p.accept("*") {
			p.parseExpression()
			p.parseAlias()
		}
	})
	if p.accept("from") {
		p.parseList(p.parseJoinedTables)
	}
	if p.accept("where") {
		p.parseExpression()
	}
	if p.accept("group", "by") {
		p.parseList(func() {
			p.accept("grouping", "sets")
			p.parseExpression()
		})
		p.accept("with", "rollup")
	}
	if p.accept("having") {
		p.parseExpression()
	}
	if p.accept("window") {
		p.parseList(func() {
			p.parseName()
			p.expect("as")
			p.parseParenthesized(p.parseWindow)
		})
	}
}

// parseAlias returns "" if there is no alias.
func (p *parser) parseAlias() string {
	if p.accept("as") {
		alias := p.advance()
		p.require(alias.kind == kindQuoted || alias.kind == kindString || alias.kind == kindWord && alias.text != "into")
		return alias.text
	}
	if p.peek(0).isName() {
		return p.parseName()
	}
	return ""
}

func (p *parser) parseJoinedTables() {
	for p.parseTable(); p.peek(0).isAnyOf("natural", "inner", "cross", "left", "right", "full", "join"); {
		p.accept("natural")
		p.acceptAnyOf("inner", "cross", "left", "right", "full")
		p.accept("outer")
		p.expect("join")
		p.parseTable()
		if p.accept("on") {
			p.parseExpression()
		} else if p.accept("using") {
			p.parseColumnNames()
		}
	}
}

func (p *parser) parseTable() {
	p.acceptAnyOf("lateral", "only")
	if p.peek(0).isAnyOf("(") {
		p.parseParenthesized(func() { p.parseQueryOr(p.parseJoinedTables) })
	} else if name := p.parseQualifiedName(); p.peek(0).isAnyOf("(") {
		p.parseTableFunction(name)
		return
	} else {
		p.require(!strings.HasPrefix(strings.ToLower(name[len(name)-1]), "pragma_")) // SQLite runs the pragma
	}
	if !p.peek(0).isAnyOf("tablesample") && p.parseAlias() != "" {
		p.parseColumnNames()
	}
	if p.accept("tablesample") {
		p.require(p.acceptAnyOf("system", "bernoulli"))
		p.parseParenthesized(p.parseExpression)
	}
}

// parseQueryOr parses the content of parentheses. The first item of the alternative may itself be a query in parentheses.
func (p *parser) parseQueryOr(parseAlternative func()) {
	if p.isAtQuery() {
		p.parseQuery()
		return
	}
	parseAlternative()
	p.parseQuerySuffix()
}

func (p *parser) parseTableFunction(name []string) {
	p.parseCall(name)
	p.accept("with", "ordinality")
	alias := p.parseAlias()
	if alias == "" {
		alias = name[len(name)-1]
		p.require(alias != "cast" && alias != "trim") // PostgreSQL gives their results other names
	}
	columns := p.parseColumnNames()
	p.require(len(alias) <= maxAliasLength && len(columns) <= maxAliasColumns)
	if _, isReused := p.functionColumns[alias]; isReused {
		columns = nil // the scopes are not tracked
	} else if p.functionColumns == nil {
		p.functionColumns = map[string][]string{}
	}
	p.functionColumns[alias] = columns
}
