package sqlquery

var binaryOperators = []string{
	"=", "and", "or", "<", ">", "<=", ">=", "<>", "!=", "==", "<=>", "+", "-", "*", "/", "%", "||", "&&", "&", "|", "^", "<<", ">>",
	"->", "->>", "~", "~*", "!~", "!~*", "@>", "<@", "@@", "?", "?|", "?&", "=>", "escape", "div", "mod", "xor", "overlaps",
}

var negatableOperators = []string{"in", "between", "like", "ilike", "regexp", "rlike", "glob"}

var intervalUnits = []string{"microsecond", "second", "minute", "hour", "day", "week", "month", "quarter", "year"}

func (p *parser) parseExpressions() { p.parseList(p.parseExpression) }

// parseExpression ignores precedence, which does not affect what an expression may call.
func (p *parser) parseExpression() {
	p.parseNested(func() {
		for p.parseOperand(); p.acceptBinaryOperator(); {
			p.parseOperand()
		}
	})
}

func (p *parser) acceptBinaryOperator() bool {
	if p.peek(0).isAnyOf("not") && (p.peek(1).isAnyOf(negatableOperators...) || p.peek(1).isAnyOf("similar")) {
		p.advance()
	}
	if p.accept("is") {
		p.accept("not")
		p.accept("distinct", "from")
		return true
	}
	return p.acceptAnyOf(binaryOperators...) || p.acceptAnyOf(negatableOperators...) || p.accept("similar", "to") || p.accept("at", "time", "zone")
}

func (p *parser) parseOperand() {
	for p.acceptAnyOf("not", "-", "+", "~") {
	}
	p.parsePrimary()
	for {
		switch {
		case p.accept("::"):
			p.parseType()
		case p.accept("collate"):
			p.parseName()
		case p.accept("["):
			if p.parseExpression(); p.accept(":") {
				p.parseExpression()
			}
			p.expect("]")
		case !p.acceptAnyOf("isnull", "notnull"):
			return
		}
	}
}

func (p *parser) parsePrimary() {
	switch next := p.peek(0); {
	case next.kind == kindString, next.kind == kindNumber, next.kind == kindParameter, next.isAnyOf("?"):
		p.advance()
	case p.accept("case"):
		p.parseCase()
	case p.accept("(", ")"): // an empty grouping set
	case next.isAnyOf("("), p.peek(1).isAnyOf("(") && p.acceptAnyOf("exists", "any", "some", "all", "array", "row"):
		p.parseParenthesized(func() { p.parseQueryOr(p.parseExpressions) })
	case p.accept("array", "["):
		if !p.accept("]") {
			p.parseExpressions()
			p.expect("]")
		}
	case next.isAnyOf("interval") && (p.peek(1).kind == kindString || p.peek(1).kind == kindNumber || p.peek(1).isName() || p.peek(1).isAnyOf("(", "-", "?")):
		p.advance()
		p.parseExpression()
		p.acceptAnyOf(intervalUnits...)
	case p.accept("timestamp", "with", "time", "zone"), p.accept("timestamp", "without", "time", "zone"):
		p.require(p.advance().kind == kindString)
	case next.isAnyOf("left", "right") && p.peek(1).isAnyOf("("):
		p.parseCall([]string{p.advance().text})
	default:
		p.parseReference()
	}
}

// parseReference parses a column, a function call, or a typed literal such as DATE '2030-01-31'.
func (p *parser) parseReference() {
	switch name := p.parseQualifiedName(); {
	case p.peek(0).isAnyOf("("):
		p.parseCall(name)
	case len(name) > 1:
		p.qualifiedColumns = append(p.qualifiedColumns, qualifiedColumn{table: name[len(name)-2], column: name[len(name)-1]})
	case p.peek(0).kind == kindString:
		p.advance()
	}
}

func (p *parser) parseCase() {
	if !p.peek(0).isAnyOf("when") {
		p.parseExpression()
	}
	for p.accept("when") {
		p.parseExpression()
		p.expect("then")
		p.parseExpression()
	}
	if p.accept("else") {
		p.parseExpression()
	}
	p.expect("end")
}

func (p *parser) parseType() {
	p.parseName()
	p.acceptAnyOf("precision", "varying", "integer")
	if p.accept("(") {
		p.parseList(func() { p.require(p.advance().kind == kindNumber) })
		p.expect(")")
	}
	_ = p.accept("with", "time", "zone") || p.accept("without", "time", "zone")
	p.accept("[", "]")
}

// parseCall parses what follows the name of a function, which must be a built-in one without side effects.
func (p *parser) parseCall(name []string) {
	function := name[len(name)-1]
	p.require(getPureFunctions()[function] && (len(name) == 1 || len(name) == 2 && name[0] == "pg_catalog"))
	if !p.accept("(", ")") && !p.accept("(", "*", ")") {
		p.parseParenthesized(func() { p.parseArguments(function) })
	}
	if p.accept("within", "group") {
		p.parseParenthesized(p.parseOrderBy)
	}
	if p.accept("filter", "(", "where") {
		p.parseExpression()
		p.expect(")")
	}
	if p.accept("over") {
		if p.peek(0).isAnyOf("(") {
			p.parseParenthesized(p.parseWindow)
		} else {
			p.parseName()
		}
	}
}

// parseArguments also accepts the keywords of calls such as EXTRACT(year FROM d) and CAST(x AS int).
func (p *parser) parseArguments(function string) {
	p.acceptAnyOf("distinct", "all")
	for p.parseExpression(); p.acceptAnyOf(",", "from", "using") || function == "substring" && p.accept("for"); {
		p.parseExpression()
	}
	if p.accept("as") {
		p.parseType()
	}
	p.parseOrderBy()
	if p.accept("separator") {
		p.require(p.advance().kind == kindString)
	}
}

func (p *parser) parseWindow() {
	frameUnits := []string{"rows", "range", "groups"}
	if next := p.peek(0); next.isName() && !next.isAnyOf("partition") && !next.isAnyOf(frameUnits...) {
		p.parseName()
	}
	if p.accept("partition", "by") {
		p.parseExpressions()
	}
	p.parseOrderBy()
	if p.acceptAnyOf(frameUnits...) {
		if p.accept("between") {
			p.parseFrameBound()
			p.expect("and")
		}
		p.parseFrameBound()
	}
}

func (p *parser) parseFrameBound() {
	if !p.accept("current", "row") {
		p.parseExpression()
		p.require(p.acceptAnyOf("preceding", "following"))
	}
}
