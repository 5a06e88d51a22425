openapi: 3.0.3
paths:
  /a: {get: {operationId: list, parameters: [$ref: 'common.yaml#/Limit']}}
  /notes:
    get:
      operationId: list
      summary: List notes
      parameters: [{name: 'page[size]', in: query, schema: {type: integer, maximum: 9007199254740993}}, {name: tags, in: query, style: pipeDelimited}]
      responses: {200: {content: {application/json: {}}}}
    post: {operationId: create, requestBody: {required: true, content: {application/json: {schema: {$ref: '#/components/schemas/Note'}}}}}
    put: {operationId: form, requestBody: {content: {application/x-www-form-urlencoded: {schema: {$ref: '#/components/schemas/Note'}, encoding: {parent: {style: deepObject}}}}}}
    patch: {operationId: external, requestBody: {content: {application/json: {schema: {$ref: 'common.yaml#/Note'}}}}}
  /notes/{id}:
    get: {operationId: cookie, parameters: [{name: theme, in: cookie}, {name: path, in: query, allowReserved: true}]}
    delete: {}
    put: {operationId: binary, requestBody: {content: {'*/*': {schema: {type: string, format: binary}}}}}
    post:
      operationId: upload
      requestBody:
        content:
          multipart/form-data:
            schema: {properties: {file: {type: string, format: binary}}, allOf: [properties: {cover: {type: string, format: binary}}]}
            encoding: {file: {contentType: text/csv}}
components:
  schemas:
    Note: {required: [text], properties: {text: {type: string, nullable: true}, parent: {$ref: '#/components/schemas/Note'}}}
