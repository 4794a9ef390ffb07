import tseslint from "typescript-eslint";

export default tseslint.config(...tseslint.configs.strict, {
  rules: {
    // Typed arrays are indexed within their bounds in every drawing loop.
    "@typescript-eslint/no-non-null-assertion": "off",
    "no-restricted-properties": [
      "error",
      { property: "innerHTML", message: "Users' text must stay text: use h() or textContent." },
    ],
  },
});
