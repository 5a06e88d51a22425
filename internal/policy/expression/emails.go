package expression

import (
	"net/mail"
	"strings"
	"unicode"

	"cel.dev/cel-go/common/types"
	"cel.dev/cel-go/common/types/ref"
	"cel.dev/cel-go/common/types/traits"
)

const errInvalidRecipients = valueFreeError("recipients must be RFC 5322 addresses, in a string or a list")

type emailAddress struct{ localPart, domain string }

// parseRecipients accepts a string of comma-separated addresses, null, an absent optional, or a list of any of these.
func parseRecipients(recipients ref.Val) ([]emailAddress, error) {
	if measureValue(recipients, maxCost) > maxCost/bytesPerCost {
		return nil, errCostExceeded
	}
	return appendRecipients(nil, recipients)
}

func appendRecipients(addresses []emailAddress, recipients ref.Val) (_ []emailAddress, err error) {
	switch recipients := recipients.(type) {
	case types.Null:
	case types.String:
		return appendAddressList(addresses, string(recipients))
	case *types.Optional:
		if recipients.HasValue() {
			return appendRecipients(addresses, recipients.GetValue())
		}
	case traits.Lister:
		for element := range iterateElements(recipients) {
			if addresses, err = appendRecipients(addresses, element); err != nil {
				return nil, err
			}
		}
	default:
		return nil, errInvalidRecipients
	}
	return addresses, nil
}

// appendAddressList rejects an @ in a display name, a comment or a local part, where a less strict parser finds
// another recipient, and the routing characters % and ! in a local part.
func appendAddressList(addresses []emailAddress, text string) ([]emailAddress, error) {
	if strings.Trim(text, " ") == "" {
		return addresses, nil
	}
	if !strings.Contains(text, `"`) {
		text = strings.ReplaceAll(text, ";", ",") // Outlook's separator
	}
	list, err := mail.ParseAddressList(text)
	if err != nil || len(list) != strings.Count(text, "@") || strings.ContainsFunc(text, unicode.IsControl) {
		return nil, errInvalidRecipients
	}
	for _, parsed := range list {
		localPart, domain, _ := strings.Cut(parsed.Address, "@")
		domain, err := normalizeHost(domain)
		if err != nil || strings.ContainsAny(localPart, "%!") || strings.Contains(localPart, "=?") || strings.Contains(parsed.Name, "@") {
			return nil, errInvalidRecipients
		}
		addresses = append(addresses, emailAddress{strings.ToLower(localPart), domain})
	}
	return addresses, nil
}
