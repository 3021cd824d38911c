needs: a FHIR server that holds its patient records
args: {fhir_api_base: "http://fhir.invalid/"}
