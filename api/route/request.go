package route

import (
	"cmp"
	"context"
	"encoding"
	"errors"
	"net/http"
	"reflect"
	"strconv"

	"github.com/gin-gonic/gin"

	"toolgate/internal/access"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

// Request is an HTTP request with its authenticated actor and quota reservations.
type Request struct {
	Gin   *gin.Context
	Actor access.Actor

	guard           *Guard
	isCompanyScoped bool // the route belongs to a company
	body            []byte

	meteredBody      meteredBody
	authenticated    bool
	responseReserved bool // the response's bytes are reserved in the quota
	releases         []func()
}

// Context is canceled when the client disconnects.
func (r *Request) Context() context.Context { return r.Gin.Request.Context() }

// WriteJSON writes v as JSON and flushes it. A network error is reported by IsResponseSent, not returned.
func (r *Request) WriteJSON(status int, v any) error {
	body, err := jsonapi.Marshal(v)
	if err == nil && r.authenticated && r.Gin.Request.Method == http.MethodGet {
		err = r.ReserveResponseBytes(len(body)) // a GET has no side effects, so it can still be rejected here
	}
	if err == nil {
		writeJSONBody(r.Gin, status, body)
	}
	return err
}

// IsResponseSent reports whether the response was written to the connection without an error.
func (r *Request) IsResponseSent() bool { return r.Gin.Writer.Written() && len(r.Gin.Errors) == 0 }

func writeJSONBody(c *gin.Context, status int, body []byte) {
	c.Header("Content-Length", strconv.Itoa(len(body)))
	c.Data(status, "application/json; charset=utf-8", body)
	if err := Flush(c); err != nil {
		_ = c.Error(err) // read by IsResponseSent
	}
}

// Flush sends the buffered response, and returns the network error that gin's own Flush discards.
func Flush(c *gin.Context) error {
	c.Writer.WriteHeaderNow()
	for writer := http.ResponseWriter(c.Writer); ; {
		wrapper, ok := writer.(interface{ Unwrap() http.ResponseWriter })
		if !ok {
			return http.NewResponseController(writer).Flush()
		}
		writer = wrapper.Unwrap()
	}
}

// Bind fills and validates a request struct from the body, the query and the path.
func Bind[In any](r *Request) (In, error) {
	in := jsonapi.NewWithDefaults[In]()
	if r.Gin.Request.Method != http.MethodGet {
		if err := bindBody(r, &in); err != nil {
			return in, err
		}
	}
	if err := bindURL(r.Gin, reflect.ValueOf(&in).Elem()); err != nil {
		return in, err
	}
	err := jsonapi.Validate(&in)
	return in, err
}

// BindFrom is Bind with body replacing the request body. The console uses it for HTML forms.
func BindFrom[In any](r *Request, body []byte) (in In, err error) {
	if err := jsonapi.CheckDepth(body, r.guard.Limits.JSONDepth); err != nil {
		return in, err
	}
	r.body = body
	return Bind[In](r)
}

// bindBody decodes the body into in. A company-scoped route also accepts a redundant companyId field, which scripts often send.
func bindBody[In any](r *Request, in *In) error {
	body, err := r.GetBody()
	if err != nil {
		return err
	}
	if !r.isCompanyScoped {
		return jsonapi.Unmarshal(body, in)
	}
	envelope := struct {
		CompanyID ids.UUID `json:"companyId"`
		Fields    *In      `json:",embed"`
	}{Fields: in}
	if err := jsonapi.Unmarshal(body, &envelope); err != nil {
		return err
	}
	if envelope.CompanyID != "" && envelope.CompanyID != r.Actor.CompanyID {
		return apierror.InvalidField("companyId", "is not the company that this request is for")
	}
	return nil
}

func bindURL(c *gin.Context, in reflect.Value) error {
	for field, value := range in.Fields() {
		if field.Anonymous && value.Kind() == reflect.Struct {
			if err := bindURL(c, value); err != nil {
				return err
			}
		} else if name := field.Tag.Get("path"); name != "" && len(c.Params) > 0 {
			text := c.Param(name)
			if name == "*" {
				text = c.Params[len(c.Params)-1].Value
			}
			if setText(value, text) != nil {
				return apierror.NotFound("Object")
			}
		} else if name := field.Tag.Get("query"); name != "" && c.Query(name) != "" {
			if err := setText(value, c.Query(name)); err != nil {
				return apierror.InvalidField(name, err.Error())
			}
		}
	}
	return nil
}

func setText(value reflect.Value, text string) error {
	switch target := value.Addr().Interface().(type) {
	case encoding.TextUnmarshaler:
		return target.UnmarshalText([]byte(text))
	case *int:
		if number, err := strconv.Atoi(text); err == nil {
			*target = number
			return nil
		}
		return errors.New("must be a whole number")
	case *bool:
		if parsed, err := strconv.ParseBool(text); err == nil {
			*target = parsed
			return nil
		}
		return errors.New("must be true or false")
	default:
		value.SetString(text)
		return nil
	}
}

// ResultWriter runs write and records whether the call's result reached the caller. *invocation.Handle implements it.
type ResultWriter interface {
	WriteResult(ctx context.Context, write func() (delivered bool))
}

// WriteCallResult is WriteJSON for a response that contains the terminal result of call, if call has completed.
func (r *Request) WriteCallResult(call ResultWriter, status int, v any) (err error) {
	call.WriteResult(r.Context(), func() bool {
		err = r.WriteJSON(status, v)
		return r.IsResponseSent()
	})
	return err
}

// GetIdempotencyKey returns fromBody or the Idempotency-Key header, which may be quoted. It returns an error if they differ.
func (r *Request) GetIdempotencyKey(fromBody string) (string, error) {
	key := fromBody
	for _, value := range r.Gin.Request.Header.Values("Idempotency-Key") {
		if unquoted, err := strconv.Unquote(value); err == nil && value[0] == '"' {
			value = unquoted
		}
		if key = cmp.Or(key, value); value == "" || value != key {
			return "", apierror.New(apierror.KindInvalid, "invalid_idempotency_key", "A request has one idempotency key, which is not empty")
		}
	}
	return key, nil
}
