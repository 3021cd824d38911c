needs: a FHIR server that holds its patient records
stops_with: FHIR server is unreachable
args: {fhir_api_base: "http://fhir.invalid/"}
