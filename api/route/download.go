package route

import (
	"io"
	"net/http"
	"time"
)

// StreamCSV sends what write produces as a download whose file name is baseName and the date.
func (r *Request) StreamCSV(baseName string, write func(io.Writer) error) error {
	header := r.Gin.Writer.Header()
	header.Set("Content-Type", "text/csv; charset=utf-8")
	header.Set("Content-Disposition", `attachment; filename="`+baseName+"-"+time.Now().UTC().Format(time.DateOnly)+`.csv"`)
	err := write(r.Gin.Writer)
	if err != nil && r.Gin.Writer.Written() {
		// Abort the connection so that the download fails. Otherwise a truncated file would appear complete.
		_ = http.NewResponseController(r.Gin.Writer).SetWriteDeadline(time.Now())
	} else if err != nil {
		header.Del("Content-Type")
		header.Del("Content-Disposition")
	}
	return err
}
