"""What the tests share: small models, inputs, servers, and the oracle."""
