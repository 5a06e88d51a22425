package openapi

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"regexp"
	"strings"

	"toolgate/connectors"
	"toolgate/connectors/httpapi"
	"toolgate/connectors/httpcall"
	"toolgate/internal/platform/egress"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/limits"
)

// maxReferencedFiles bounds the requests of one import.
const maxReferencedFiles = 1000

// readDocument loads the connection's document, and calls use with it. An error is a *connectors.Failure.
func (u *upstream) readDocument(ctx context.Context, credential connectors.Credential, use func(*document) error) error {
	text, files := DecodeInlineDocument(u.Document), (*fileSet)(nil)
	if u.DocumentURL != "" {
		rootURL, err := url.Parse(u.DocumentURL)
		if err != nil {
			return httpcall.ToFailure(&egress.Error{Code: egress.CodeInvalidRequest, Message: "documentUrl is not a URL"})
		}
		credential = u.selectDocumentCredential(credential)
		root, err := u.fetchFile(ctx, rootURL, credential, true)
		if err != nil {
			return err
		}
		text, files = root.text, &fileSet{
			rootURL: root.url, limits: u.limits, remainingBytes: u.limits.ResultBytes, loaded: map[string]loadedFile{},
			fetch: func(target *url.URL) (fetchedFile, error) { return u.fetchFile(ctx, target, credential, false) },
		}
	}
	doc, err := parseDocument(text, files, u.limits)
	if err == nil {
		err = use(doc)
	}
	switch {
	case files != nil && files.transientFailure != nil:
		return files.transientFailure
	case err != nil:
		return &connectors.Failure{Effect: connectors.EffectNone, Code: CodeInvalidDocument, Message: err.Error()}
	}
	return nil
}

// selectDocumentCredential returns the part of credential that may be sent to the origin of documentUrl.
func (u *upstream) selectDocumentCredential(credential connectors.Credential) connectors.Credential {
	selected := connectors.Credential{Query: url.Values{}}
	if IsSameOrigin(u.DocumentURL, u.BaseURL) {
		selected.Headers = credential.Headers
		maps.Copy(selected.Query, credential.Query)
	}
	maps.Copy(selected.Query, credential.DocumentQuery)
	return selected
}

type fetchedFile struct {
	url  *url.URL // after redirects
	text []byte
}

// fetchFile follows redirects, to another origin only if allowsOtherOrigin. It sends credential only to the origin of documentUrl.
func (u *upstream) fetchFile(ctx context.Context, target *url.URL, credential connectors.Credential, allowsOtherOrigin bool) (fetchedFile, error) {
	for redirectCount := 0; ; redirectCount++ {
		if !IsSameOrigin(target.String(), u.DocumentURL) {
			credential = connectors.Credential{}
		}
		resp, err := httpcall.Send(ctx, u.client, http.MethodGet, target.String(), nil, credential)
		if err != nil {
			return fetchedFile{}, err
		}
		if resp.StatusCode == http.StatusOK {
			text, err := httpcall.ReadBody(resp, u.limits.ResultBytes)
			_ = resp.Body.Close()
			return fetchedFile{target, text}, err
		}
		_ = resp.Body.Close()
		location := egress.GetRedirectLocation(resp)
		if location == nil || egress.CheckRedirect(target, location, redirectCount) != "" || !allowsOtherOrigin && !egress.IsSameOrigin(target, location) {
			failure := httpcall.NewStatusFailure(httpapi.CodeStatus, resp.StatusCode)
			failure.Retryable = failure.Retryable || resp.StatusCode >= http.StatusInternalServerError
			return fetchedFile{}, failure
		}
		target = removeParameters(location, credential.Query)
	}
}

// removeParameters returns target without the query parameters in excluded, which a redirect often repeats.
// It does not re-encode another query, which may be signed.
func removeParameters(target *url.URL, excluded url.Values) *url.URL {
	query := target.Query()
	for name := range excluded {
		if query.Has(name) {
			query.Del(name)
			target.RawQuery = query.Encode()
		}
	}
	return target
}

// fileSet loads the files that a document references, each at most once and only from the origin of rootURL.
type fileSet struct {
	rootURL        *url.URL
	fetch          func(*url.URL) (fetchedFile, error)
	limits         limits.Limits
	remainingBytes int64
	loaded         map[string]loadedFile // by path and query
	// transientFailure fails the import, which would otherwise change or remove tools because of an outage.
	transientFailure *connectors.Failure
}

type loadedFile struct {
	root *node
	err  error
}

// loadFile returns the file at location, which is relative to rootURL. The caller prefixes an error with the reference.
func (f *fileSet) loadFile(location string) (*node, error) {
	target, err := f.rootURL.Parse(location)
	if err != nil || target.User != nil || !egress.IsSameOrigin(f.rootURL, target) {
		return nil, errors.New("is not on the document's origin")
	}
	file, isLoaded := f.loaded[target.RequestURI()]
	switch {
	case isLoaded:
	case f.transientFailure != nil:
		file.err = f.transientFailure
	case len(f.loaded) >= maxReferencedFiles:
		file.err = fmt.Errorf("exceeds the limit of %d referenced files", maxReferencedFiles)
	default:
		file.root, file.err = f.fetchAndParse(target)
		f.loaded[target.RequestURI()] = file
	}
	return file.root, file.err
}

func (f *fileSet) fetchAndParse(target *url.URL) (*node, error) {
	errTooLarge := fmt.Errorf("takes the referenced files above %d bytes (--max-result-bytes)", f.limits.ResultBytes)
	if f.remainingBytes < 0 {
		return nil, errTooLarge
	}
	file, err := f.fetch(target)
	if failure, ok := errors.AsType[*connectors.Failure](err); ok && (failure.Retryable || failure.Effect == connectors.EffectUnknown) {
		failure.Message = fmt.Sprintf("The referenced file %s could not be fetched: %s", egress.FormatLocation(target), failure.Message)
		f.transientFailure = failure
	} else if ok && failure.Code == connectors.CodeTooLarge {
		f.remainingBytes = -1
	}
	if err != nil {
		return nil, fmt.Errorf("could not be fetched: %w", err)
	}
	raw, err := convertToJSON(decodeText(file.text), f.limits)
	if f.remainingBytes -= int64(max(len(raw), len(file.text))); err != nil {
		return nil, fmt.Errorf("cannot be read: %w", err)
	}
	if raw = f.rebaseRefs(raw, file.url); f.remainingBytes < 0 {
		return nil, errTooLarge
	}
	return &node{raw: raw}, nil
}

var refMemberPattern = regexp.MustCompile(`"\$ref"\s*:\s*("(?:[^"\\]|\\.)*")`)

// rebaseRefs makes the references in the JSON text of fileURL relative to rootURL, so that a value resolves without its file's context.
func (f *fileSet) rebaseRefs(raw []byte, fileURL *url.URL) []byte {
	return refMemberPattern.ReplaceAllFunc(raw, func(member []byte) []byte {
		location, fragment, _ := strings.Cut(jsonapi.GetString(refMemberPattern.FindSubmatch(member)[1]), "#")
		target, err := fileURL.Parse(location)
		switch {
		case err != nil || f.remainingBytes < 0:
			return member
		case target.User != nil || !egress.IsSameOrigin(f.rootURL, target):
			location = target.String()
		case target.RequestURI() == f.rootURL.RequestURI() && fragment != "":
			location = ""
		default:
			location = target.RequestURI()
		}
		rebased := append([]byte(`"$ref":`), encodeString(strings.TrimSuffix(location+"#"+fragment, "#"))...)
		f.remainingBytes -= int64(len(rebased) - len(member))
		return rebased
	})
}
