needs: a FHIR server that holds its patient records
