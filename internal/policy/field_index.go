package policy

import "slices"

// fieldIndex indexes the rules that compare one field with a list of strings or with a numeric bound,
// so that a call does not evaluate each of many such rules.
type fieldIndex struct {
	field                    *field
	ruleSet                  sparseSet
	stringIndex              valueIndex
	lowerBounds, upperBounds []threshold // in ascending order
}

type threshold struct {
	bound     *decimal
	ruleIndex int
}

// indexFields indexes each rule by its first indexable predicate.
func indexFields(rules []*rule) []*fieldIndex {
	var indexes []*fieldIndex
	byField := map[*field]*fieldIndex{}
	for _, r := range rules {
		index := slices.IndexFunc(r.predicates, isIndexable)
		if index < 0 {
			continue
		}
		p := &r.predicates[index]
		if byField[p.field] == nil {
			byField[p.field] = &fieldIndex{field: p.field}
			indexes = append(indexes, byField[p.field])
		}
		byField[p.field].add(r.index, p)
	}
	compareBounds := func(a, b threshold) int { return a.bound.compare(b.bound) }
	for _, x := range indexes {
		slices.SortFunc(x.lowerBounds, compareBounds)
		slices.SortFunc(x.upperBounds, compareBounds)
	}
	return indexes
}

func isIndexable(p predicate) bool {
	if p.operator == fieldEquals || p.operator == fieldIn {
		return !slices.ContainsFunc(p.operands, func(v *value) bool { return v.kind != kindString })
	}
	return p.operator == fieldGreaterThan || p.operator == fieldLessThan
}

func (x *fieldIndex) add(ruleIndex int, p *predicate) {
	x.ruleSet = x.ruleSet.insert(ruleIndex)
	switch p.operator {
	case fieldGreaterThan:
		x.lowerBounds = append(x.lowerBounds, threshold{&p.operands[0].number, ruleIndex})
	case fieldLessThan:
		x.upperBounds = append(x.upperBounds, threshold{&p.operands[0].number, ruleIndex})
	default:
		texts := make([]string, len(p.operands))
		for i, operand := range p.operands {
			texts[i] = operand.text
		}
		x.stringIndex.add(ruleIndex, texts)
	}
}

// filterRules removes from set the rules whose predicate is mismatched. Indeterminate rules remain, since they deny the call.
func (x *fieldIndex) filterRules(set, scratch bitSet, found *value) {
	switch {
	case found == nil:
		for _, p := range x.ruleSet {
			set[p.word] &^= p.bits
		}
	case found.kind == kindString:
		x.stringIndex.filterRules(set, scratch, found.text)
	case found.kind == kindNumber:
		compareToBound := func(t threshold, literal decimal) int { return t.bound.compare(&literal) }
		successor := found.number
		successor.epsilon = 1
		first, _ := slices.BinarySearchFunc(x.lowerBounds, found.number, compareToBound)
		end, _ := slices.BinarySearchFunc(x.upperBounds, successor, compareToBound)
		for _, mismatchedBounds := range [][]threshold{x.lowerBounds[first:], x.upperBounds[:end]} {
			for _, t := range mismatchedBounds {
				set.remove(t.ruleIndex)
			}
		}
	}
}
