// Ids that depend on no path, so that a build gives the same bytes in every folder.
module.exports = { optimization: { moduleIds: "natural", chunkIds: "natural" } };
